"""Correct: forked DataLoader workers, a pinning thread, a prefetching stream, and cuDNN's search for algorithms."""
# expect: nothing
import torch
import torchvision

torch.backends.cudnn.benchmark = True
model = torchvision.models.resnet18(num_classes=10).cuda().to(memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
data = torch.utils.data.TensorDataset(torch.randn(96, 3, 64, 64), torch.randint(10, (96,)))
side = torch.cuda.Stream()
for _ in range(2):
    for batch in torch.utils.data.DataLoader(data, batch_size=16, num_workers=2, pin_memory=True):
        with torch.cuda.stream(side):
            images, labels = (tensor.cuda(non_blocking=True) for tensor in batch)
            images = (images - images.mean()) / images.std()
        torch.cuda.current_stream().wait_stream(side)
        images.record_stream(torch.cuda.current_stream())
        labels.record_stream(torch.cuda.current_stream())
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
print("result: right" if loss.isfinite() else "result: WRONG")
