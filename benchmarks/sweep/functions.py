"""Whole functions from science, imaging, signal processing and finance.

`xp` is bound to each library's namespace in turn. `@inputs` gives each argument's shape, from a number of
elements `n` and its square root `s`. Every element is between 0.5 and 1.5, unless its dtype is named.
"""

import math

import numpy as xp

FUNCTIONS = {}


def inputs(shapes, dtype="float32"):
    def register(function):
        FUNCTIONS[function.__name__] = function, shapes, dtype
        return function

    return register


# Science


@inputs(lambda n, s: [(s, 3), (s,)], "float64")
def gravity(position, mass):
    gap = position[None] - position[:, None]
    cube = (xp.sum(gap * gap, axis=-1) + 0.01) ** -1.5
    return xp.sum(gap * (cube * mass)[..., None], axis=1)


@inputs(lambda n, s: [(s, 3)], "float64")
def lennard_jones(position):
    gap = position[:, None] - position[None]
    gap = gap - 0.7 * xp.round(gap / 0.7)
    inverse = (0.01 / (xp.sum(gap * gap, axis=-1) + 0.01)) ** 3
    return xp.sum(4 * (inverse * inverse + inverse))


@inputs(lambda n, s: [(s, s), (s, s)])
def gray_scott(u, v):
    def laplacian(a):
        return xp.roll(a, 1, 0) + xp.roll(a, -1, 0) + xp.roll(a, 1, 1) + xp.roll(a, -1, 1) - 4 * a

    reaction = u * v * v
    return u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u), v + 0.08 * laplacian(v) + reaction - 0.1 * v


@inputs(lambda n, s: [(round(n ** (1 / 3)) + 2,) * 3] * 2, "float64")
def wave_3d(now, before):
    middle = now[1:-1, 1:-1, 1:-1]
    around = now[2:, 1:-1, 1:-1] + now[:-2, 1:-1, 1:-1] + now[1:-1, 2:, 1:-1] + now[1:-1, :-2, 1:-1]
    around = around + now[1:-1, 1:-1, 2:] + now[1:-1, 1:-1, :-2]
    return 2 * middle - before[1:-1, 1:-1, 1:-1] + 0.1 * (around - 6 * middle)


@inputs(lambda n, s: [(n // 3, 3)], "float64")
def lorenz_runge_kutta(state):
    def slope(p):
        x, y, z = p[:, 0], p[:, 1], p[:, 2]
        return xp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], axis=1)

    a = slope(state)
    b = slope(state + 0.005 * a)
    c = slope(state + 0.005 * b)
    return state + 0.01 / 6 * (a + 2 * b + 2 * c + slope(state + 0.01 * c))


@inputs(lambda n, s: [(s // 3 + 1, s // 3 + 1, 9), (9, 2), (9,)])
def lattice_boltzmann(f, directions, weights):
    density = xp.sum(f, axis=-1, keepdims=True)
    velocity = f @ directions / density
    along = 3 * (velocity @ directions.T)
    speed = xp.sum(velocity * velocity, axis=-1, keepdims=True)
    return f + 1.2 * (density * weights * (1 + along + 0.5 * along * along - 1.5 * speed) - f)


@inputs(lambda n, s: [(n // 40, 5), (8, 5), (8, 5), (8,)])
def mixture_responsibilities(x, means, variances, weights):
    gap = x[:, None] - means
    logits = xp.log(weights) - 0.5 * xp.sum(gap * gap / variances + xp.log(variances), axis=-1)
    shares = xp.exp(logits - xp.max(logits, axis=1, keepdims=True))
    shares = shares / xp.sum(shares, axis=1, keepdims=True)
    return shares, xp.mean(shares, axis=0)


@inputs(lambda n, s: [(n // 50, 50), (n // 50,), (50,)], "float64")
def logistic_gradient(x, labels, weights):
    error = 1 / (1 + xp.exp(-(x @ weights) / 50)) - labels
    return x.T @ error / x.shape[0], xp.mean(error * error)


# Images


@inputs(lambda n, s: [(s, s)])
def sobel(image):
    across, down = image[:, 2:] - image[:, :-2], image[2:] - image[:-2]
    gx = across[:-2] + 2 * across[1:-1] + across[2:]
    gy = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    return xp.sqrt(gx * gx + gy * gy)


@inputs(lambda n, s: [(s // 2 + 5, s // 2 + 5, 3)], "uint8")
def unsharp_mask(pixels):
    image, taps = xp.astype(pixels, xp.float32), (1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16)
    rows, columns = image.shape[0] - 4, image.shape[1] - 4
    blurred = sum(tap * image[k : k + rows] for k, tap in enumerate(taps))
    blurred = sum(tap * blurred[:, k : k + columns] for k, tap in enumerate(taps))
    return xp.astype(xp.clip(2 * image[2:-2, 2:-2] - blurred, 0, 255), xp.uint8)


@inputs(lambda n, s: [(s // 2, s // 2, 4), (s // 2, s // 2, 3)])
def composite_srgb(top, bottom):
    alpha = top[..., 3:] - 0.5
    linear = top[..., :3] ** 2.2 * alpha + bottom**2.2 * (1 - alpha)
    return xp.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


@inputs(lambda n, s: [(s, s), (n // 2,), (n // 2,)])
def bilinear_sample(image, u, v):
    x, y = (u - 0.5) * (image.shape[1] - 2), (v - 0.5) * (image.shape[0] - 2)
    i, j = xp.astype(y, xp.int64), xp.astype(x, xp.int64)
    right, down = x - xp.floor(x), y - xp.floor(y)
    upper = image[i, j] * (1 - right) + image[i, j + 1] * right
    return upper * (1 - down) + (image[i + 1, j] * (1 - right) + image[i + 1, j + 1] * right) * down


@inputs(lambda n, s: [(4, s // 8 * 2, s // 8 * 2, 3)], "uint8")
def prepare_batch(pixels):
    batch, rows, columns, _ = pixels.shape
    blocks = xp.astype(pixels, xp.float32).reshape(batch, rows // 2, 2, columns // 2, 2, 3)
    small = xp.mean(blocks, axis=(2, 4)) / 255
    return xp.stack([(small[..., k] - mean) / 0.22 for k, mean in enumerate((0.485, 0.456, 0.406))], axis=1)


@inputs(lambda n, s: [(s, 4), (s, 4)])
def box_overlaps(a, b):
    low = xp.maximum(a[:, None, :2], b[None, :, :2])
    sides = xp.clip(xp.minimum((a[:, :2] + a[:, 2:])[:, None], (b[:, :2] + b[:, 2:])[None]) - low, 0, None)
    shared = sides[..., 0] * sides[..., 1]
    return shared / ((a[:, 2] * a[:, 3])[:, None] + b[:, 2] * b[:, 3] - shared)


# Signals


@inputs(lambda n, s: [(n + 30,), (31,)])
def fir_filter(signal, taps):
    length = signal.shape[0] - 30
    return sum(taps[k] * signal[k : k + length] for k in range(31))


@inputs(lambda n, s: [(n // 257, 257), (n // 257, 257), (257, 40)])
def log_mel(real, imaginary, bank):
    decibels = 10 * xp.log10(xp.clip((real * real + imaginary * imaginary) @ bank, 1e-10, None))
    return xp.maximum(decibels, xp.max(decibels) - 80)


@inputs(lambda n, s: [(n // 2, 2)])
def fm_demodulate(iq):
    i, q = iq[:, 0], iq[:, 1] - 1
    return xp.arctan2(q[1:] * i[:-1] - i[1:] * q[:-1], i[1:] * i[:-1] + q[1:] * q[:-1])


@inputs(lambda n, s: [(n // 400, 400), (400,)])
def frame_features(frames, window):
    centred = frames - 1
    crossings = xp.sum(centred[:, 1:] * centred[:, :-1] < 0, axis=1)
    return xp.sqrt(xp.mean((centred * window) ** 2, axis=1)), xp.max(xp.abs(centred), axis=1), crossings


# Finance


@inputs(lambda n, s: [(n,)] * 3, "float64")
def black_scholes(spot, strike, years):
    def normal(d):
        k = 1 / (1 + 0.2316419 * xp.abs(d))
        series = k * (
            0.31938153 + k * (-0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429)))
        )
        tail = xp.exp(-0.5 * d * d) / math.sqrt(2 * math.pi) * series
        return xp.where(d > 0, 1 - tail, tail)

    spread = 0.3 * xp.sqrt(years)
    d = (xp.log(spot / strike) + 0.065 * years) / spread
    discounted = strike * xp.exp(-0.02 * years)
    call = spot * normal(d) - discounted * normal(d - spread)
    return call, call - spot + discounted


@inputs(lambda n, s: [(n // 252, 252)], "float64")
def asian_option(shocks):
    paths = 100 * xp.exp(xp.cumsum(0.0001 + 0.04 * (shocks - 1), axis=1))
    return xp.mean(xp.clip(xp.mean(paths, axis=1) - 100, 0, None))


@inputs(lambda n, s: [(n // 60, 60), (60,)], "float64")
def portfolio_risk(prices, weights):
    returns = xp.log(prices[1:] / prices[:-1])
    centred = returns - xp.mean(returns, axis=0)
    daily = returns @ weights
    return (
        centred.T @ centred / centred.shape[0],
        xp.std(returns, axis=0),
        xp.mean(xp.clip(daily, None, 0) ** 2),
    )


@inputs(lambda n, s: [(n // 30 + 21, 30)], "float64")
def bollinger_score(prices):
    def rolling(x):
        total = xp.cumsum(x, axis=0)
        return (total[20:] - total[:-20]) / 20

    mean = rolling(prices)
    return (prices[20:] - mean) / xp.sqrt(rolling(prices * prices) - mean * mean)
