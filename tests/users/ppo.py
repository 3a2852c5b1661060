"""PPO in the manner of CleanRL: wrapped environments, running statistics, gradients reduced by hand."""

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributions import Categorical

import phalanx_train as phalanx

num_envs, num_steps, num_iterations, update_epochs, minibatch_size = 2, 6, 14, 2, 6


class Walk:
    def __init__(self, seed):
        self.np_random = np.random.default_rng(seed)

    def reset(self):
        self.state = self.np_random.uniform(-0.5, 0.5, 4)
        self.elapsed = 0
        return self.state.copy()

    def step(self, action):
        self.state = self.state + (action - 0.5) * 0.3 + self.np_random.normal(0, 0.1, 4)
        self.elapsed += 1
        return self.state.copy(), -abs(self.state[0]), self.elapsed >= 9


class RunningMeanStd:
    def __init__(self):
        self.mean, self.var, self.count = np.zeros(4), np.ones(4), 1e-4

    def update(self, x):
        delta, total = x.mean(0) - self.mean, self.count + len(x)
        self.var = (self.var * self.count + x.var(0) * len(x) + delta**2 * self.count * len(x) / total) / total
        self.mean, self.count = self.mean + delta * len(x) / total, total


class VecNormalize:
    def __init__(self, envs):
        self.envs = envs
        self.obs_rms = RunningMeanStd()

    def normalize(self, obs):
        self.obs_rms.update(obs)
        return (obs - self.obs_rms.mean) / np.sqrt(self.obs_rms.var + 1e-8)

    def reset(self):
        return self.normalize(np.stack([env.reset() for env in self.envs]))

    def step(self, actions):
        results = []
        for env, action in zip(self.envs, actions, strict=True):
            obs, reward, done = env.step(action)
            results.append((env.reset() if done else obs, reward, done))
        obs, rewards, dones = map(np.array, zip(*results, strict=True))
        return self.normalize(obs), rewards, dones


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
        self.actor = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))

    def get_action_and_value(self, x, action=None):
        probs = Categorical(logits=self.actor(x))
        action = probs.sample() if action is None else action
        return action, probs.log_prob(action), self.critic(x).flatten()


def main():
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(1)
    agent = Agent()
    torch.manual_seed(2 + rank)
    np.random.seed(2 + rank)
    envs = VecNormalize([Walk(rank * num_envs + i) for i in range(num_envs)])
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-2, eps=1e-5)
    obs = torch.zeros(num_steps, num_envs, 4)
    actions, logprobs, rewards, dones, values = (torch.zeros(num_steps, num_envs) for _ in range(5))
    global_step = 0
    progress = {"next_obs": torch.Tensor(envs.reset()), "next_done": torch.zeros(num_envs)}

    state = phalanx.State(
        agent=agent,
        optimizer=optimizer,
        progress=progress,
        envs=[vars(each) for each in envs.envs],
        obs_rms=vars(envs.obs_rms),
    )
    for iteration in range(state.step + 1, num_iterations + 1):
        optimizer.param_groups[0]["lr"] = (1.0 - (iteration - 1.0) / num_iterations) * 1e-2
        next_obs, next_done = progress["next_obs"], progress["next_done"]
        for step in range(num_steps):
            global_step += num_envs * world_size
            obs[step], dones[step] = next_obs, next_done
            with torch.no_grad():
                actions[step], logprobs[step], values[step] = agent.get_action_and_value(next_obs)
            next_obs, reward, next_done = envs.step(actions[step].numpy())
            rewards[step] = torch.tensor(reward)
            next_obs, next_done = torch.Tensor(next_obs), torch.Tensor(next_done)
        progress["next_obs"], progress["next_done"] = next_obs, next_done

        with torch.no_grad():
            advantages, lastgaelam = torch.zeros_like(rewards), 0
            for t in reversed(range(num_steps)):
                last = t == num_steps - 1
                nonterminal = 1.0 - (next_done if last else dones[t + 1])
                delta = (
                    rewards[t]
                    + 0.99 * (agent.critic(next_obs).flatten() if last else values[t + 1]) * nonterminal
                    - values[t]
                )
                advantages[t] = lastgaelam = delta + 0.99 * 0.95 * nonterminal * lastgaelam
            returns = advantages + values

        b_inds = np.arange(num_steps * num_envs)
        for _ in range(update_epochs):
            np.random.shuffle(b_inds)
            for start in range(0, len(b_inds), minibatch_size):
                mb = b_inds[start : start + minibatch_size]
                _, newlogprob, newvalue = agent.get_action_and_value(
                    obs.flatten(0, 1)[mb], actions.flatten().long()[mb]
                )
                ratio, advantage = (newlogprob - logprobs.flatten()[mb]).exp(), advantages.flatten()[mb]
                loss = torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)).mean()
                loss = loss + 0.25 * ((newvalue - returns.flatten()[mb]) ** 2).mean()
                optimizer.zero_grad()
                loss.backward()
                grads = torch.cat([p.grad.view(-1) for p in agent.parameters()])
                dist.all_reduce(grads)
                for p, grad in zip(
                    agent.parameters(), grads.split([p.numel() for p in agent.parameters()]), strict=True
                ):
                    p.grad.copy_(grad.view_as(p) / world_size)
                optimizer.step()
        print(f"global_step={global_step} loss={loss.item():.4f}")
        state.commit()
    if rank == 0:
        torch.save(agent.state_dict(), "ppo.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
