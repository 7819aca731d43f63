"""Trains a small convolutional network on CIFAR-10. Stop it at any time: the same command resumes it."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torchvision import datasets, transforms

from feedline.torch import DataLoader  # was: from torch.utils.data import DataLoader


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="data")
    parser.add_argument("--download", action="store_true", help="fetch the data if it is missing")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--checkpoint", type=Path, default="cifar.pt")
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


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


def main():
    args = parse_arguments()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
    finish = [transforms.ToTensor(), transforms.Normalize((0.49, 0.48, 0.45), (0.25, 0.24, 0.26))]
    train = datasets.CIFAR10(args.data, True, transforms.Compose(augment + finish), download=args.download)
    test = datasets.CIFAR10(args.data, False, transforms.Compose(finish), download=args.download)
    loader = DataLoader(train, batch_size=64, shuffle=True, num_workers=args.workers, pin_memory=True)
    test_loader = DataLoader(test, batch_size=500, num_workers=args.workers, pin_memory=True)

    model = nn.Sequential(block(3, 16), block(16, 32), block(32, 64), nn.Flatten(), nn.Linear(64 * 4 * 4, 10))
    model.to(device)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    parts = {"model": model, "optimiser": optimiser, "loader": loader}
    step = resume(args.checkpoint, parts)

    for epoch in range(loader.epoch, args.epochs):
        for images, labels in loader:
            images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
            loss = nn.functional.cross_entropy(model(images), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            step += 1
            if step % args.save_every == 0:
                save(args.checkpoint, parts, step)
                print(f"epoch {epoch}, step {step}: loss {loss.item():.3f}")
    save(args.checkpoint, parts, step)

    model.eval()
    with torch.no_grad():
        right = sum((model(images.to(device)).argmax(1).cpu() == labels).sum().item() for images, labels in test_loader)
    print(f"test accuracy {right / len(test):.1%}")


if __name__ == "__main__":
    main()
