from torch import nn


class Small(nn.Module):
    def __init__(self, shapes, width=7):
        super().__init__()
        self.layer = nn.Linear(shapes["vector"][0], width)

    def forward(self, inputs):
        return self.layer(inputs["vector"]).tanh()


class Centred(Small):
    """The ONNX exporter names a result after its operation, so this one's would be `mean`, as an output is."""

    def forward(self, inputs):
        features = super().forward(inputs)
        return features - features.mean(-1, keepdim=True)


class Backbone(nn.Module):
    """A backbone with both kinds of batch norm, and a neck after it."""

    def __init__(self, shapes):
        super().__init__()
        layers = nn.Linear(shapes["vector"][0], 6), nn.BatchNorm1d(6), nn.Tanh(), nn.BatchNorm1d(6, affine=False)
        self.backbone = nn.Sequential(*layers)
        self.neck = nn.Linear(6, 5)

    def forward(self, inputs):
        return self.neck(self.backbone(inputs["vector"]))


class Bypass(nn.Module):
    """A backbone for the image, and a layer of its own for the vector."""

    def __init__(self, shapes):
        super().__init__()
        self.backbone = nn.Conv2d(shapes["image0"][0], 2, 3)
        self.joints = nn.Linear(shapes["vector"][0], 2)

    def forward(self, inputs):
        return self.backbone(inputs["image0"]).mean((2, 3)) + self.joints(inputs["vector"])
