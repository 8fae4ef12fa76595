from torch import nn


class Small(nn.Module):
    def __init__(self, shapes, width=7):
        super().__init__()
        self.layer = nn.Linear(shapes["vector"][0], width)

    def forward(self, inputs):
        return self.layer(inputs["vector"]).tanh()
