"""Configurations at random, for the long run: any parts that the manual lets combine."""

from tests.machine.storages import LISTS
from tests.machine.twin.samplers import SAMPLERS
from tests.machine.twin.slices import SLICE_SAMPLERS
from tests.machine.twin.subsets import SUBSETS
from tests.machine.twin.views import UNITS, VIEWS

SELECTIVE = {"top_k", "diversity", "replacing_diversity", "reservoir"}
PACKED = {"deduplicate", "zstd", "lz4"}
OPTIONS = {"consolidated", "interleave", "dtypes", *PACKED}
HINDSIGHT = {word for word in VIEWS if "hindsight" in word}
WINDOWS = {"sequence", "subgoals"}
EPISODIC = {*SLICE_SAMPLERS, *VIEWS, *WINDOWS}
STATEFUL = {"without_replacement", "consuming", "fifo", "mix_in", "prioritized_mix_in"}
BUDGETS = {"token_budget", "budgeted_fifo"}
STATEFUL |= {"slice_epochs", *BUDGETS}
UNUSUAL = {*SAMPLERS, *SLICE_SAMPLERS} - {"uniform", "prioritized"}

CHOICES = [
    (0.45, ["memmap", "memmap", "tensor", *LISTS]),
    (0.25, ["consolidated", "interleave"]),
    (0.35, ["deduplicate"]),
    (0.35, ["zstd", "lz4"]),
    (0.3, ["dtypes"]),
    (0.35, ["ndim2", "interleaved", "env_ids"]),
    (0.9, [*SAMPLERS, *SLICE_SAMPLERS, *["prioritized"] * 4]),
    (0.5, [*sorted(SELECTIVE), "generations", "generations", "round_robin"]),
    (0.3, list(UNITS)),
    (0.25, sorted(HINDSIGHT)),
    (0.25, ["n_step"]),
    (0.4, ["windows"]),
    (0.25, ["transform"]),
    (0.35, ["shared", "prefetch", "limited"]),
    (0.3, ["sequence_rows"]),
    (0.25, ["predicate", "split"]),
    (0.25, ["counted"]),
    (0.15, ["normalize"]),
]
"""With each chance, a buffer takes one of these words, unless it clashes with an earlier one."""
CLASHES = [
    ({*LISTS, "tensor"}, OPTIONS | {"ndim2"}),
    (set(LISTS), EPISODIC),
    ({*LISTS, "tensor"}, {"declared"}),
    ({"ragged"}, {*LISTS, "tensor", "ndim2"}),
    (BUDGETS, SELECTIVE),  # The twin would have to know the order within a write.
    ({"memmap"}, {"consolidated", "interleave"}),
    ({"shared"}, {*LISTS, "prefetch"}),
    (SELECTIVE, EPISODIC | {"ndim2", "consuming"}),
    (set(SLICE_SAMPLERS), WINDOWS),
    ({"consuming"}, EPISODIC | {"ndim2"}),
    ({"streaming_slices"}, {"ndim2", "interleaved"}),
    ({"interleaved"}, {"no_ids"}),
    ({"prefetch"}, STATEFUL),  # The twin cannot tell when their rows were used up.
    ({"prefetch"}, {"counted"}),
    (set(SUBSETS), {"limited"}),
    ({"split"}, {*SELECTIVE, *LISTS}),
    ({"sequence_rows"}, EPISODIC | SELECTIVE | UNUSUAL | {"deduplicate", "transform", "tensor"}),
    ({"sequence_rows"}, {"interleaved", "env_ids", "limited"}),
    ({"on_device"}, {"memmap", "consolidated", "interleave", "shared", "compressed_list", *PACKED}),
    ({"to_device"}, {"transform", "sequence_rows"}),
]
ALWAYS = {"sequence_rows"}
LONERS = {"consuming", "transform"}
"""The twin has these only in a buffer that has its storage to itself."""
IN_COMPOSITES = {"prefetch", "limited", "shared", "windows", *BUDGETS}
STORAGE_WORDS = {
    *OPTIONS,
    *LISTS,
    "memmap",
    "tensor",
    "ndim2",
    "interleaved",
    "env_ids",
    *SELECTIVE,
}


def draw_configuration(random, places=()):
    """Return the text of a configuration, with one of the words `places`, if any are given."""
    common = random.choices(
        ["", "tiny", "atari", "many", "huge", "giant"], weights=[60, 15, 10, 4, 4, 1]
    )
    common += [word for word in ("global_seed", "no_ids") if random.random() < 0.15]
    common += [random.choice(places)] if places else []
    drawer = random.choice(
        [_alone] * 4 + [_ensemble] * 3 + [_pair, _pair, _agents, _agents, _special]
    )
    if drawer is not _agents and common[0] in ("", "tiny", "many") and random.random() < 0.3:
        common.append("ragged")
    return drawer(random, {word for word in common if word})


def _buffer(random, given, banned):
    words, banned = set(given), banned | (set() if "ragged" in given else BUDGETS)
    for chance, choices in CHOICES:
        word = random.choice(choices)
        if random.random() < chance and word not in banned and not _clash(words | {word}):
            words.add(word)
    if "tensor" in words and "predicate" in words and random.random() < 0.6:
        words ^= {"predicate", "listed"}
    return words


def draw_buffer(random, given, banned):
    """Return the text of a buffer with the `given` words, and none that is `banned`."""
    return _text(_buffer(random, given, banned))


def _clash(words):
    return any(words & first and words & second for first, second in CLASHES)


def _text(words, *members):
    own = " ".join(sorted(words)) or "plain"
    return f"{own}({', '.join(members)})" if members else own


def _alone(random, common):
    schema = {word for word in ("declared", "text") if random.random() < 0.3}
    return draw_buffer(random, common | schema, ALWAYS)


def _on_one_storage(random, first, common, banned):
    """Return a buffer that shares the storage of `first`, and has a writer like it."""
    second = _buffer(
        random,
        first & STORAGE_WORDS | common,
        banned | STORAGE_WORDS | {"generations", "round_robin"},
    )
    return second - (STORAGE_WORDS - SELECTIVE) | {"same"}


def _pair(random, common):
    banned = ALWAYS | LONERS
    first = _buffer(random, common, banned)
    second = _on_one_storage(random, first, common, banned | IN_COMPOSITES)
    if not second & SUBSETS.keys() and random.random() < 0.4:
        second.add("listed")
    return _text(common | {"pair"}, _text(first - common), _text(second - common))


def _ensemble(random, common, outer=None):
    mix = random.choice(["exact", "exact", "parts", "from_all"])
    own, banned = {mix}, ALWAYS | IN_COMPOSITES | (outer or set())
    if outer is None:
        own |= {
            random.choice(
                ["routed", "routed", "routed_by_dim", "exact" if mix == "exact" else "lazy"]
            )
        }
        own |= {random.choice([mix, mix, mix, "shared", "prefetch"])}
        own -= {"shared"} if "on_device" in common else set()
    elif "ndim2" in outer:
        own |= {"routed"}
    if "ragged" in common and "routed_by_dim" in own:  # A jagged tensor has one batch dimension.
        own ^= {"routed", "routed_by_dim"}
    if own & {"routed", "routed_by_dim"}:
        banned |= {"ndim2", "env_ids"}  # One write has the same keys for all members.
    if "shared" in own:
        banned |= set(LISTS)
    if "prefetch" in own:
        banned |= STATEFUL | {"counted"}
    if mix != "exact":
        # Parts must be equally long. Nested ones run together, which hides where each begins.
        banned |= WINDOWS | (set() if outer is None else HINDSIGHT)
    members, previous = [], None
    for _ in range(random.choice([2, 2, 3])):
        if outer is None and "routed_by_dim" not in own and random.random() < 0.15:
            previous = None
            members.append(_ensemble(random, common, banned))
        elif previous and not previous & (LONERS | SELECTIVE) and random.random() < 0.4:
            same = _on_one_storage(random, previous, common, banned | LONERS)
            members.append(_text(same - common))
        else:
            previous = _buffer(random, common, banned)
            members.append(_text(previous - common))
    return _text(own | (common if outer is None else set()), *members)


def _special(random, common):
    """The mixes that admit only some samplers."""
    mix = random.choice(["by_priority", "epochs", "offline_to_online"])
    given, banned = set(), ALWAYS | IN_COMPOSITES | UNUSUAL
    if mix == "epochs":
        banned |= {"prioritized", *WINDOWS}
    if mix == "by_priority":
        given, banned = {"prioritized"}, banned | {"uniform"}
    members = [_buffer(random, common | given, banned) - common for _ in range(2)]
    if mix == "offline_to_online":
        members[0], common = {"tensor", "immutable"}, common - {"ragged"}
    return _text(common | {mix}, *map(_text, members))


def _agents(random, common):
    banned = {*LISTS, "ndim2", "interleaved", "env_ids", "tensor", "prefetch", "limited"} | WINDOWS
    banned |= {*SUBSETS, "windows", "normalize"}
    if random.random() < 0.35:
        joint = _buffer(random, common, banned | ALWAYS | EPISODIC | PACKED)
        return _text(common | {"lockstep"}, _text(joint - common))
    members = [_text(_buffer(random, common, banned) - common) for _ in range(2)]
    return _text(common | {"independent"}, *members)
