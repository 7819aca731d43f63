"""Trains a digit classifier on MNIST. Stop it at any time: the same command resumes it."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import random_split
from torchvision import datasets, transforms

from feedline.torch import DataLoader  # was: from torch.utils.data import DataLoader


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="data")
    parser.add_argument("--download", action="store_true", help="fetch the data if it is missing")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoint", type=Path, default="mnist.pt")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    return parser.parse_args()


def save(path, parts, step):
    state = {name: part.state_dict() for name, part in parts.items()}
    draft = path.with_name(path.name + ".tmp")
    torch.save({**state, "rng": torch.get_rng_state(), "step": step}, draft)
    draft.replace(path)  # so that a crash while writing leaves the last checkpoint whole


def resume(path, parts):
    """Returns the number of steps already taken."""
    if not path.exists():
        return 0
    state = torch.load(path, map_location="cpu")
    for name, part in parts.items():
        part.load_state_dict(state[name])
    torch.set_rng_state(state["rng"])  # the loader never sets the global generator
    return state["step"]


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    return sum((model(images).argmax(1) == labels).sum().item() for images, labels in loader) / len(loader.dataset)


def main():
    args = parse_arguments()
    torch.manual_seed(0)  # also makes the split the same after a restart
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))])
    labelled = datasets.MNIST(args.data, train=True, transform=transform, download=args.download)
    test = datasets.MNIST(args.data, train=False, transform=transform, download=args.download)
    train, validation = random_split(labelled, [0.9, 0.1])
    loader = DataLoader(train, batch_size=64, shuffle=True)
    # Every pass draws a seed. With a generator of its own, validating does not change what training draws.
    validation_loader = DataLoader(validation, batch_size=1000, generator=torch.Generator())
    test_loader = DataLoader(test, batch_size=1000)

    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))
    optimiser = torch.optim.Adam(model.parameters())
    parts = {"model": model, "optimiser": optimiser, "loader": loader}
    step = resume(args.checkpoint, parts)

    for epoch in range(loader.epoch, args.epochs):
        model.train()
        for images, labels in loader:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimiser.step()
            step += 1
            if step % args.save_every == 0:
                save(args.checkpoint, parts, step)
        print(f"epoch {epoch}: validation accuracy {accuracy(model, validation_loader):.1%}")
    save(args.checkpoint, parts, step)
    print(f"test accuracy {accuracy(model, test_loader):.1%}")


if __name__ == "__main__":
    main()
