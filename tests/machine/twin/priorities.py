"""The twin of a sampler's priorities."""

ALPHA, BETA, EPS = 0.7, 0.5, 1e-8


class Priorities:
    def __init__(self):
        self.by_stay, self.highest, self.dropped = {}, 1.0, 0

    def set(self, stay, value):
        self.by_stay[stay], self.highest = value, max(self.highest, value)

    def update(self, store, stay, value):
        """Set a sampled row's priority, unless it has been overwritten or may not be drawn."""
        if stay not in store.slots:
            self.dropped += 1
        elif stay not in store.barred:
            self.set(stay, value)

    def of(self, store):
        return [0.0 if stay in store.barred else self.by_stay[stay] for stay in store.stays]

    def masses(self, store):
        """Return those of the rows that may be drawn, by slot."""
        return {s: (self.by_stay[store.stays[s]] + EPS) ** ALPHA for s in store.drawable()}

    def weights(self, store):
        masses = self.masses(store)
        least = min(masses.values())
        return {slot: (mass / least) ** -BETA for slot, mass in masses.items()}
