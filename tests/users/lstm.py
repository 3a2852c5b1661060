"""PyTorch's word language model: a carried hidden state, and a rate that falls on a plateau."""

import math

import torch
import torch.distributed as dist
from torch import nn

import phalanx_train as phalanx

ntokens, bptt, batch_size, epochs = 20, 5, 4, 4
torch.manual_seed(1111)
corpus = torch.randint(ntokens, (4, 26 * batch_size))
val_data = torch.randint(ntokens, (11, batch_size))


class RNNModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.2)
        self.encoder = nn.Embedding(ntokens, 8)
        self.rnn = nn.LSTM(8, 8, 2, dropout=0.2)
        self.decoder = nn.Linear(8, ntokens)
        self.decoder.weight = self.encoder.weight

    def forward(self, tokens, hidden):
        output, hidden = self.rnn(self.drop(self.encoder(tokens)), hidden)
        return self.decoder(self.drop(output)).view(-1, ntokens).log_softmax(1), hidden

    def init_hidden(self):
        return torch.zeros(2, batch_size, 8), torch.zeros(2, batch_size, 8)


net = RNNModel()
criterion = nn.NLLLoss()


def repackage_hidden(h):
    return h.detach() if isinstance(h, torch.Tensor) else tuple(repackage_hidden(v) for v in h)


def get_batch(source, i):
    seq_len = min(bptt, len(source) - 1 - i)
    return source[i : i + seq_len], source[i + 1 : i + 1 + seq_len].reshape(-1)


@torch.no_grad()
def evaluate():
    net.eval()
    total_loss, hidden = 0.0, net.init_hidden()
    for i in range(0, len(val_data) - 1, bptt):
        data, targets = get_batch(val_data, i)
        output, hidden = net(data, hidden)
        total_loss += len(data) * criterion(output, targets).item()
    return total_loss / (len(val_data) - 1)


@phalanx.recoverable
def main():
    dist.init_process_group("gloo")
    train_data = corpus[dist.get_rank()].view(batch_size, -1).t().contiguous()
    model = nn.parallel.DistributedDataParallel(net)
    progress = {"lr": 20.0, "best_val_loss": None, "hidden": None}
    state = phalanx.State(model=model, progress=progress)
    for epoch in state.epochs(epochs):
        model.train()
        progress["hidden"] = net.init_hidden()
        for i in state.batches(range(0, len(train_data) - 1, bptt)):
            data, targets = get_batch(train_data, i)
            model.zero_grad()
            progress["hidden"] = repackage_hidden(progress["hidden"])
            output, progress["hidden"] = model(data, progress["hidden"])
            criterion(output, targets).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            for p in model.parameters():
                p.data.add_(p.grad, alpha=-progress["lr"])
            state.commit()
        val_loss = evaluate()
        print(f"| end of epoch {epoch:3d} | valid ppl {math.exp(val_loss):8.2f}")
        if not progress["best_val_loss"] or val_loss < progress["best_val_loss"]:
            progress["best_val_loss"] = val_loss
            if dist.get_rank() == 0:
                torch.save(net.state_dict(), "model.pt")
        else:
            progress["lr"] /= 4.0
    dist.destroy_process_group()


main()
