"""Correct: a ResNet is trained inside a function, so that nothing of it is left at exit."""
# expect: nothing
import torch
from kit import print_roles
from torchvision.models import resnet18


def main():
    net = resnet18().cuda()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad(set_to_none=False)
        images, labels = torch.randn(32, 3, 224, 224, device="cuda"), torch.randint(1000, (32,), device="cuda")
        torch.nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
    print_roles(net, optimizer)


main()
