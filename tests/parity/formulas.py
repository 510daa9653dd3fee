"""Each loss stated in PyTorch from its definition, with none of kdjax's rearrangements."""

import torch
from torch.nn import functional as F


def divergence(p, q):
    return (p * (p.log() - q.log())).sum(-1).mean()


def kl(s, t, T):
    return F.kl_div(F.log_softmax(s / T, -1), F.softmax(t / T, -1), reduction="batchmean") * T**2


def reverse_kl(s, t, T):
    return divergence(F.softmax(s / T, -1), F.softmax(t / T, -1)) * T**2


def jsd(s, t, T, beta=0.5):
    q, p = F.softmax(s / T, -1), F.softmax(t / T, -1)
    m = beta * p + (1 - beta) * q
    return (beta * divergence(p, m) + (1 - beta) * divergence(q, m)) * T**2


def dkd(s, t, y, T, a=1.0, b=8.0):
    target = F.one_hot(y, s.shape[1]).bool()
    binary, others = [], []
    for probabilities in (F.softmax(t / T, -1), F.softmax(s / T, -1)):
        rest = probabilities[~target].view(len(y), -1)
        binary.append(torch.stack([probabilities[target], rest.sum(1)], 1))
        others.append(rest / rest.sum(1, keepdim=True))
    return (a * divergence(*binary) + b * divergence(*others)) * T**2


def dist(s, t, T):
    def pearson(a, b):
        return torch.stack(
            [torch.corrcoef(torch.stack(pair))[0, 1] for pair in zip(a, b, strict=True)]
        )

    q, p = F.softmax(s / T, -1), F.softmax(t / T, -1)
    return (2 - pearson(q, p).mean() - pearson(q.T, p.T).mean()) * T**2


def standardize(z):
    return (z - z.mean(-1, keepdim=True)) / (z.std(-1, keepdim=True) + 1e-7)


# Features are channels first from here on.


def mse(s, t):
    return F.mse_loss(F.normalize(s, dim=1), F.normalize(t, dim=1))


def attention(s, t):
    return F.mse_loss(*(F.normalize(x.square().mean(1).flatten(1)) for x in (s, t)))


def nst(s, t):
    s, t = (F.normalize(x.flatten(2), dim=2) for x in (s, t))

    def kernel(a, b):
        return (a[:, :, None] * b[:, None]).sum(-1).square().mean()

    return kernel(t, t) + kernel(s, s) - 2 * kernel(s, t)


def similarity(s, t):
    s, t = (F.normalize(x.flatten(1) @ x.flatten(1).T) for x in (s, t))
    return (s - t).square().sum() / len(s) ** 2


def pkt(s, t):
    q, p = (
        (F.cosine_similarity(x.flatten(1)[:, None], x.flatten(1)[None], -1) + 1) / 2 for x in (s, t)
    )
    q, p = q / q.sum(1, keepdim=True), p / p.sum(1, keepdim=True)
    return (p * ((p + 1e-7) / (q + 1e-7)).log()).mean()


def rkd(s, t):
    def relations(x):
        offsets = x.flatten(1)[None] - x.flatten(1)[:, None]
        distances, directions = offsets.norm(dim=-1), F.normalize(offsets, dim=-1)
        return distances / distances[distances > 0].mean(), directions @ directions.mT

    (our_distances, our_angles), (distances, angles) = relations(s), relations(t)
    return 25 * F.huber_loss(our_distances, distances) + 50 * F.huber_loss(our_angles, angles)


def review(s, t):
    total, weight, weights = F.mse_loss(s, t), 1.0, 1.0
    for size in (4, 2, 1):
        if size < s.shape[2]:
            weight /= 2
            total = total + weight * F.mse_loss(*(F.adaptive_avg_pool2d(x, size) for x in (s, t)))
            weights += weight
    return total / weights
