"""DQN in the manner of CleanRL: an environment, a replay buffer, a target network, and learning that starts late."""

import random
from collections import deque, namedtuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import phalanx_train as phalanx

Transition = namedtuple("Transition", ("obs", "action", "next_obs", "reward", "done"))


class Walk:
    def reset(self, seed=None):
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self.state = self.np_random.uniform(-0.5, 0.5, 4).astype(np.float32)
        self.elapsed = 0
        return self.state.copy(), {}

    def step(self, action):
        self.state += (action - 0.5) * 0.3 + self.np_random.normal(0, 0.1, 4).astype(np.float32)
        self.elapsed += 1
        return self.state.copy(), 1.0, bool(abs(self.state[0]) > 1), self.elapsed >= 9, {}


class ReplayMemory:
    def __init__(self, capacity):
        self.memory = deque(maxlen=capacity)

    def push(self, *args):
        self.memory.append(Transition(*args))

    def sample(self, batch_size):
        batch = Transition(*zip(*random.sample(self.memory, batch_size), strict=True))
        return Transition(*(torch.as_tensor(np.array(column)) for column in batch))


def make_network():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))


if __name__ == "__main__":
    total_timesteps, learning_starts, train_frequency, target_network_frequency = 90, 20, 2, 16
    dist.init_process_group("gloo")
    seed = 1 + dist.get_rank()
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    env = Walk()
    q_network = nn.parallel.DistributedDataParallel(make_network())
    optimizer = torch.optim.Adam(q_network.parameters(), lr=1e-2)
    target_network = make_network()
    target_network.load_state_dict(q_network.module.state_dict())
    rb = ReplayMemory(32)
    progress = {"obs": env.reset(seed=seed)[0]}
    episodic_return = 0.0

    state = phalanx.State(
        q_network=q_network,
        target_network=target_network,
        optimizer=optimizer,
        rb=vars(rb),
        progress=progress,
        env=vars(env),
    )
    for global_step in range(state.step, total_timesteps):
        epsilon = max(1 - global_step / 40, 0.05)
        if random.random() < epsilon:
            action = random.randrange(2)
        else:
            with torch.no_grad():
                action = int(q_network.module(torch.Tensor(progress["obs"])).argmax())
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rb.push(progress["obs"], action, next_obs, reward, terminated)
        episodic_return += reward
        progress["obs"] = next_obs
        if terminated or truncated:
            print(f"global_step={global_step}, episodic_return={episodic_return}")
            episodic_return = 0.0
            progress["obs"], _ = env.reset()

        if global_step > learning_starts:
            if global_step % train_frequency == 0:
                data = rb.sample(8)
                with torch.no_grad():
                    td_target = data.reward.float() + 0.99 * target_network(data.next_obs).max(1)[0] * ~data.done
                loss = F.mse_loss(td_target, q_network(data.obs).gather(1, data.action[:, None]).squeeze())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            if global_step % target_network_frequency == 0:
                target_network.load_state_dict(q_network.module.state_dict())
        state.commit()
    if dist.get_rank() == 0:
        torch.save(q_network.module.state_dict(), "dqn.pt")
    dist.destroy_process_group()
