"""Fit a linear model by gradient descent, and compare it with the exact least-squares solution."""

import numpy as np

import tensorweld as tw
from tensorweld import nn, optim


def main() -> None:
    random = np.random.default_rng(0)
    x = random.standard_normal((1000, 5), np.float32)
    y = x @ np.float32([2, -1, 0.5, 0, 3]) + 4 + 0.1 * random.standard_normal(1000, np.float32)

    model, optimiser = nn.Linear(5, 1), optim.SGD(lr=0.1, momentum=0.5)
    state = optim.init(optimiser, model)

    def loss(model, x, y):
        return nn.squared_error(model(x)[:, 0], y).mean()

    @tw.jit
    def train(model, state, x, y):
        return optim.step(optimiser, loss, model, state, x, y)

    for step in range(51):
        value, model, state = train(model, state, x, y)
        if step % 10 == 0:
            print(f"step {step:2}: loss {value:.4f}")

    fitted = np.append(model.weight, model.bias)
    exact = np.linalg.lstsq(np.column_stack([x, np.ones(len(x))]), y)[0]
    print("weights and bias:", *(f"{value:.3f}" for value in fitted))
    print(f"largest difference from least squares: {abs(fitted - exact).max():.1e}")


if __name__ == "__main__":
    main()
