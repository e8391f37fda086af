"""What LoRA adapters add to a product."""

from torch import Tensor

from baton.kernels.lora import Lora


def add_lora(out: Tensor, x: Tensor, lora: Lora, scale: float = 1.0) -> None:
    stack = lora.stack
    for place in lora.place.unique().tolist():
        if not stack.blocks[place]:
            continue
        rows = (lora.place == place).nonzero()[:, 0]
        b = stack.b[place - 1].transpose(0, 1).flatten(1).to(x.dtype)
        for module, a in enumerate(stack.a[place - 1].to(x.dtype)):
            columns = (stack.module == module).nonzero()[:, 0]
            out[rows[:, None], columns] += scale * (x[rows] @ a.T @ b[columns].T)
