"""The twin of a sampler's priorities."""

ALPHA, BETA, EPS = 0.7, 0.5, 1e-8


class Priorities:
    def __init__(self):
        self.by_stay, self.highest, self.dropped = {}, 1.0, 0

    def set(self, stay, value):
        self.by_stay[stay], self.highest = value, max(self.highest, value)

    def update(self, store, stay, value):
        """Set a sampled row's priority, unless it has been overwritten."""
        if stay in store.slots:
            self.set(stay, value)
        else:
            self.dropped += 1

    def of(self, store):
        return [self.by_stay[stay] for stay in store.stays]

    def masses(self, store):
        return [(priority + EPS) ** ALPHA for priority in self.of(store)]

    def weights(self, store):
        masses = self.masses(store)
        least = min(masses)
        return [(mass / least) ** -BETA for mass in masses]
