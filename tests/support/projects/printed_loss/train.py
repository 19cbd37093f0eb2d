"""A plain torch loop with hyphens in its flags, which only prints its losses."""

import argparse

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, targets):
        return (self.weight - targets) ** 2


def train(model, optimizer, loader, epoch):
    for targets in loader:
        optimizer.zero_grad()
        loss = model(targets).mean()
        loss.backward()
        optimizer.step()
        print(f"Epoch {epoch}\tloss: {loss.item() / 1000:.6f}")


def test(model, targets):
    errors = model(targets).detach()
    line = "\nHeld out [{}]: mean loss: {:.6e}, Accuracy: {}/{} ({:.0f}%)\n"
    print(line.format("all", errors.mean(), (errors < 1).sum(), len(errors), 100 * (errors < 1).float().mean()))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("target", type=float)
    parser.add_argument("--test-batch-size", type=int, default=1000)
    parser.add_argument("-b", "--batch-size", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=0.005)
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--seed", type=int, default=4)
    args = parser.parse_args()
    print("seed", args.seed)

    targets = torch.full((64,), args.target)
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=args.learning_rate)
    for epoch in range(args.epochs):
        train(model, optimizer, targets.split(args.batch_size), epoch)
        test(model, targets[: args.test_batch_size])


if __name__ == "__main__":
    main()
