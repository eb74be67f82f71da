"""A case is one thing to time: a contender in a scene."""

from typing import NamedTuple


class Scene(NamedTuple):
    model: str
    format: str
    # cold, warm, again (after the same contender's cold load), held (by `ckptfs warm`) or save
    state: str
    ways: int = 1  # load rank 1's part of a split in this many
    together: bool = False  # ... or every rank's, each in its own process

    def __str__(self):
        split = f" {'all' if self.together else 'one'} of {self.ways}" if self.ways > 1 else ""
        return f"{self.model} {self.format} {self.state}{split}"

    def by(self, who):
        return Case(self, who)

    @property
    def ranks(self):
        return range(self.ways) if self.together else [min(self.ways - 1, 1)]


OURS = ("ckptfs", "ioctl", "command", "view", "load_into", "load", "stream", "dcp.Reader")
PEER_FORMATS = {"flashpack": "flashpack", "tensorizer": "tensorizer", "torch.load": "torch"}


class Case(NamedTuple):
    scene: Scene
    who: str  # NAME or NAME[FLAG,KEY=VALUE,...]

    @property
    def name(self):
        return self.who.partition("[")[0]

    @property
    def is_ours(self):
        return self.name in OURS

    @property
    def needs_gpu(self):
        return self.name == "ioctl" or "alloc" in self.options

    @property
    def format(self):
        """Some peers read only a format of their own."""
        return PEER_FORMATS.get(self.name, self.scene.format)

    @property
    def options(self):
        """Every option; a flag's value is the empty string."""
        terms = self.who.partition("[")[2].removesuffix("]").split(",")
        return dict(term.partition("=")[::2] for term in terms if term)

    @property
    def environment(self):
        return {key: value for key, value in self.options.items() if key.isupper()}

    @property
    def settings(self):
        """The options that are for the loader or, with the flag `mount`, for the daemon."""
        taken = {"mount", "alloc", *self.environment}
        return {key: value for key, value in self.options.items() if key not in taken}
