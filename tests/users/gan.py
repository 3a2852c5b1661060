"""DCGAN as in PyTorch's tutorial, with spectral norm and CycleGAN's pool of old fakes. It recovers in place."""

import random

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import phalanx_train as phalanx

random.seed(999)
torch.manual_seed(999)
nz, num_epochs = 8, 4
dataset = TensorDataset(torch.randn(96, 1, 8, 8).tanh())


class ImagePool:
    def __init__(self, pool_size):
        self.pool_size = pool_size
        self.num_imgs = 0
        self.images = []

    def query(self, images):
        chosen = []
        for image in images:
            image = torch.unsqueeze(image.data, 0)
            if self.num_imgs < self.pool_size:
                self.num_imgs += 1
                self.images.append(image)
            elif random.uniform(0, 1) > 0.5:
                random_id = random.randint(0, self.pool_size - 1)
                image, self.images[random_id] = self.images[random_id].clone(), image
            chosen.append(image)
        return torch.cat(chosen, 0)


def weights_init(m):
    if "Conv" in m.__class__.__name__:
        nn.init.normal_(m.weight.data, 0.0, 0.02)


generator = nn.Sequential(
    nn.ConvTranspose2d(nz, 8, 4), nn.BatchNorm2d(8), nn.ReLU(True), nn.ConvTranspose2d(8, 1, 4, 2, 1), nn.Tanh()
)
discriminator = nn.Sequential(
    nn.utils.spectral_norm(nn.Conv2d(1, 8, 4, 2, 1)), nn.LeakyReLU(0.2), nn.Conv2d(8, 1, 4), nn.Sigmoid()
)
generator.apply(weights_init)
discriminator.apply(weights_init)
criterion = nn.BCELoss()
fixed_noise = torch.randn(4, nz, 1, 1)


@phalanx.recoverable
def train():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    dataloader = DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset))
    netG, netD = DDP(generator), DDP(discriminator, broadcast_buffers=False)
    optimizerD = optim.Adam(netD.parameters(), lr=2e-3, betas=(0.5, 0.999))
    optimizerG = optim.Adam(netG.parameters(), lr=2e-3, betas=(0.5, 0.999))
    pool = ImagePool(10)
    img_list, G_losses, D_losses = [], [], []
    state = phalanx.State(
        netG=netG,
        netD=netD,
        optimizerD=optimizerD,
        optimizerG=optimizerG,
        pool=vars(pool),
        G_losses=G_losses,
        D_losses=D_losses,
        img_list=img_list,
    )
    for epoch in state.epochs(num_epochs):
        for i, data in state.batches(dataloader).enumerate():
            netD.zero_grad()
            label = torch.full((len(data[0]),), 1.0)
            errD_real = criterion(netD(data[0]).view(-1), label)
            errD_real.backward()
            fake = netG(torch.randn(len(label), nz, 1, 1))
            label.fill_(0.0)
            errD_fake = criterion(netD(pool.query(fake.detach())).view(-1), label)
            errD_fake.backward()
            errD = errD_real + errD_fake
            optimizerD.step()

            netG.zero_grad()
            label.fill_(1.0)
            errG = criterion(netD(fake).view(-1), label)
            errG.backward()
            optimizerG.step()
            state.commit()

            if i % 3 == 0:
                print(
                    f"[{epoch}/{num_epochs}][{i}/{len(dataloader)}] Loss_D: {errD.item():.4f} Loss_G: {errG.item():.4f}"
                )
            G_losses.append(errG.item())
            D_losses.append(errD.item())
            if state.step % 5 == 0 or (epoch == num_epochs - 1 and i == len(dataloader) - 1):
                with torch.no_grad():
                    img_list.append(netG(fixed_noise).detach().cpu())
    if dist.get_rank() == 0:
        torch.save(
            {"G": generator.state_dict(), "images": img_list, "G_losses": G_losses, "D_losses": D_losses}, "gan.pt"
        )
    dist.destroy_process_group()


train()
