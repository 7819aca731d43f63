"""Trains a small GAN on a folder of images. Stop it at any time: the same command resumes it."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torchvision import datasets, transforms
from torchvision.utils import save_image

from feedline.torch import DataLoader  # was: from torch.utils.data import DataLoader

SIZE, NOISE = 32, 64


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds CLASS/NAME.jpg")
    parser.add_argument("--pictures", type=Path, default=".", help="the folder for real.png and fake.png")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--checkpoint", type=Path, default="gan.pt")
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


def up(inputs, outputs, stride=2, padding=1):
    return nn.Sequential(nn.ConvTranspose2d(inputs, outputs, 4, stride, padding), nn.BatchNorm2d(outputs), nn.ReLU())


def down(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.2))


def descend(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def main():
    args = parse_arguments()
    torch.manual_seed(0)
    crop = [transforms.Resize(SIZE), transforms.CenterCrop(SIZE)]
    finish = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)]
    photos = datasets.ImageFolder(args.data, transforms.Compose(crop + finish))
    loader = DataLoader(photos, batch_size=64, shuffle=True, num_workers=args.workers)

    artist = nn.Sequential(up(NOISE, 64, 1, 0), up(64, 32), up(32, 16), nn.ConvTranspose2d(16, 3, 4, 2, 1), nn.Tanh())
    critic = nn.Sequential(down(3, 16), down(16, 32), down(32, 64), nn.Conv2d(64, 1, 4))
    artist_optimiser = torch.optim.Adam(artist.parameters(), lr=2e-4, betas=(0.5, 0.999))
    critic_optimiser = torch.optim.Adam(critic.parameters(), lr=2e-4, betas=(0.5, 0.999))
    parts = {
        "artist": artist,
        "critic": critic,
        "artist_optimiser": artist_optimiser,
        "critic_optimiser": critic_optimiser,
        "loader": loader,
    }
    step = resume(args.checkpoint, parts)

    args.pictures.mkdir(parents=True, exist_ok=True)
    softplus = nn.functional.softplus
    for epoch in range(loader.epoch, args.epochs):
        for real, _ in loader:
            fake = artist(torch.randn(len(real), NOISE, 1, 1))
            critic_loss = (softplus(-critic(real)) + softplus(critic(fake.detach()))).mean()
            descend(critic_optimiser, critic_loss)
            descend(artist_optimiser, softplus(-critic(fake)).mean())
            # Drawn here because a look ahead with next(iter(loader)) would count as a pass.
            if step % args.save_every == 0:
                save_image(real / 2 + 0.5, args.pictures / "real.png")
                save_image(fake / 2 + 0.5, args.pictures / "fake.png")
                print(f"epoch {epoch}, step {step}: critic's loss {critic_loss.item():.3f}")
            step += 1
            if step % args.save_every == 0:
                save(args.checkpoint, parts, step)
    save(args.checkpoint, parts, step)


if __name__ == "__main__":
    main()
