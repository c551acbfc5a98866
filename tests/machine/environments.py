"""Where rows come from: environments whose steps follow each other as users' do."""

import random

from tests.machine.rows import LONGEST, Row

ENDS = ("next.done", "next.terminated", "next.truncated")
ENV_IDS = "collector.env_ids"


class Dice(random.Random):
    """The choices of one operation, and serial numbers that no other row of a program has."""

    def __init__(self, seed, serials):
        super().__init__(seed)
        self.serials = serials

    def chance(self, share):
        return self.random() < share

    def score(self):
        """Return a score that no other row has, so that rankings have no ties."""
        return next(self.serials) * 648391 % 1048573 / 2**18


def step(dice, before=None, *, last=False):
    """Return the step after `before`, or an episode's first. Frames are stacks of two."""
    serial = next(dice.serials)
    goes_on = before is not None and not any(before[key] for key in ENDS)
    pixels = before["next.pixels"] if goes_on else (2 * serial + 1,) * 2
    done, terminated = last or dice.chance(0.18), dice.chance(0.5)
    return Row(
        {
            "serial": serial,
            "episode": before.get("episode") if goes_on else serial,
            "env": 0,
            "pixels": pixels,
            "state": before["next.state"] if goes_on else dice.randrange(60),
            "action": dice.randrange(10),
            "score": dice.score(),
            "version": -dice.randrange(4),
            "prompt": dice.randrange(3),
            "desired_goal": -serial,
            "next.pixels": (pixels[1], 2 * serial),
            "next.state": dice.randrange(60),
            "next.achieved_goal": serial,
            "next.reward": dice.randrange(-8, 9) / 4,
            "next.done": done,
            "next.terminated": done and terminated,
            "next.truncated": done and not terminated,
        }
    )


class Environments:
    """Some environments, which step together as `lanes` or else take turns at random."""

    def __init__(self, count, *, lanes, ids, text=False, named=False, ragged=False):
        self.latest, self.lanes, self.ids, self.text = [None] * count, lanes, ids, text
        self.named, self.ragged = named, ragged

    def draft(self, dice, count, after=()):
        """Return the steps that would come next, or after the drafted steps `after`."""
        latest, rows = self._latest_after(after), []
        for number in range(count):
            env = number % len(latest) if self.lanes else dice.randrange(len(latest))
            latest[env] = step(dice, latest[env]) | {"env": env}
            rows.append(self.dressed(latest[env]))
        return rows

    def stray(self, dice):
        """Return a whole episode of one step, which may be put anywhere."""
        return self.dressed(step(dice, last=True))

    def advance(self, rows):
        """Hear that drafted steps were taken. Until then, a refusal costs no environment a step."""
        self.latest = self._latest_after(rows)

    def dressed(self, row):
        if self.named:
            row = row | {ENV_IDS: row["env"]}
        for key, longest in LONGEST.items() if self.ragged else ():
            length = random.Random(row["serial"] * longest).randint(-1, longest)
            row = row | {key: (max(0, length), row["serial"])}
        if self.text:  # Some values recur, and some never do.
            row = row | {"task": f"tâche {row['prompt'] or row['serial']:07}"}
        return row if self.ids else Row({key: row[key] for key in row if key != "episode"})

    def undressed(self, row):
        return row

    def _latest_after(self, rows):
        latest = list(self.latest)
        for row in rows:
            latest[row["env"]] = self.undressed(row)
        return latest


class JointEnvironments(Environments):
    """Steps of a cat, and of a mouse that is sometimes absent, beside keys that both share."""

    SHARED = ("serial", "env", "state", "action", "score", "version", "prompt")

    def dressed(self, row):
        present = row["serial"] % 4 > 0
        mouse = {"state": row["state"] * present, "next.done": row["next.done"] and present}
        agents = {"cat": {**row, "mask": True}, "mouse": {**mouse, "mask": present}}
        own = {f"{name}.{key}": value for name in agents for key, value in agents[name].items()}
        return Row({key: row[key] for key in self.SHARED}) | own

    def undressed(self, row):
        return Row({key[4:]: value for key, value in row.items() if key.startswith("cat.")})
