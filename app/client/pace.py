"""Chooses the size of an upload's pieces from how the earlier ones fared."""

_FIRST = 1 << 20  # nginx takes no more by default
_MIN = 1 << 14
_MAX = 1 << 26
_SECONDS = 5.0  # the server sees nothing of a piece that a proxy is still collecting
_STAKE = 1 / 3
_STAKE_AFTER_A_CUT = 1 / 8


class Pace:
    """Large pieces save round trips, but a proxy may refuse one, and loses the whole of one that is cut.

    So past 1 MiB, a piece stakes only a share of the bytes that have come through since the last cut.
    """

    def __init__(self) -> None:
        self.size = _FIRST
        """The most bytes that the next request should hold."""
        self._limit = _MAX
        self._largest_arrived = 0
        self._since_cut = 0
        self._stake = _STAKE
        self._suspects_a_limit = False

    def arrived(self, size: int, seconds: float) -> None:
        self._since_cut += size
        if size > self._largest_arrived:
            self._largest_arrived = size
            self._suspects_a_limit = False
        if size == self.size:  # a short last piece says little about the link's speed
            in_time = size * _SECONDS / max(seconds, 1e-6)
            at_stake = max(_FIRST, self._since_cut * self._stake)
            self.size = int(max(_MIN, min(2 * size, in_time, at_stake, self._limit)))

    def cut(self, size: int) -> None:
        """Two cuts of a size that has never arrived count as a limit, since some proxies just hang up."""
        if size > self._largest_arrived > 0:
            if self._suspects_a_limit:
                self._limit = max(_MIN, self._largest_arrived)
            self._suspects_a_limit = True
        self._since_cut = 0
        self._stake = _STAKE_AFTER_A_CUT
        self.size = max(_MIN, min(self.size // 2, _FIRST, self._limit))

    def refused(self, size: int) -> bool:
        """Notes a proxy's 413. Returns False if no smaller piece is worth trying."""
        has_worked = size // 2 <= self._largest_arrived < size
        self.size = self._limit = max(_MIN, self._largest_arrived if has_worked else size // 2)
        return size > _MIN
