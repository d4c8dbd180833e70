"""The papers' baselines: a particle swarm, and conjugate gradients around a classical solver."""

import numpy as np


def swarm(costs, lower, upper, generator, particles=40, inertia=0.8, learning=2.0, iterations=200):
    """The defaults are those of Wu et al. `costs` takes a row for each particle."""
    places = generator.uniform(lower, upper, (particles, len(lower)))
    speeds, own_best, own_costs = np.zeros_like(places), places.copy(), costs(places)
    fastest = 0.2 * (np.asarray(upper) - lower)  # with these factors a swarm diverges unless its speed is limited
    for _ in range(iterations):
        toward_own, toward_all = learning * generator.random((2, *places.shape))
        speeds = (
            inertia * speeds + toward_own * (own_best - places) + toward_all * (own_best[own_costs.argmin()] - places)
        )
        speeds = speeds.clip(-fastest, fastest)
        places = (places + speeds).clip(lower, upper)
        better = (now := costs(places)) < own_costs
        own_best[better], own_costs[better] = places[better], now[better]
    return own_best[own_costs.argmin()]


def one_step_costs(states, step):
    """Wu et al.'s objective for Lorenz's system: how well one Runge-Kutta step predicts each reading from the last."""

    def costs(places):
        sigma, gamma, beta = places.T[:, :, None]

        def rates(state):
            x, y, z = state
            return np.array([sigma * (y - x), x * (gamma - z) - y, x * y - beta * z])

        before = np.repeat(states[:, None, :-1], len(places), axis=1)
        first = rates(before)
        second = rates(before + step / 2 * first)
        third = rates(before + step / 2 * second)
        after = before + step / 6 * (first + 2 * second + 2 * third + rates(before + step * third))
        return np.square(after - states[:, None, 1:]).mean(axis=(0, 2))

    return costs


def conjugate_gradients(residuals, start, iterations=100, tolerance=1e-6):
    """Polak-Ribière directions on the sum of squares, with the step length that the linearised problem gives."""
    place, direction, last = np.array(start, float), 0.0, None
    for _ in range(iterations):
        now = residuals(place)
        jacobian = np.transpose([(residuals(place + step) - now) / 1e-4 for step in 1e-4 * np.eye(len(place))])
        gradient = now @ jacobian
        memory = 0.0 if last is None else max(0.0, gradient @ (gradient - last) / (last @ last))
        direction, last = memory * direction - gradient, gradient
        move = -(gradient @ direction) / np.square(jacobian @ direction).sum() * direction
        while np.abs(move).max() > tolerance and not np.square(residuals(place + move)).sum() < now @ now:
            move /= 2
        place += move
        if np.abs(move).max() <= tolerance:
            break
    return place
