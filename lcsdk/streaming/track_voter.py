"""Combines the per-frame results of tracked objects into one decision per track."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from lcsdk.errors import InputError, SettingError
from lcsdk.result import Result

# A class needs the first fraction of a track's votes to be chosen, and the second to remain so.
_SELECTION_FRACTION, _RETENTION_FRACTION = 0.6, 0.4
_UNKNOWN = None, False


class _Track:
    def __init__(self, result: Result) -> None:
        self._votes: Counter[tuple[str | None, bool]] = Counter()
        self.result = result

    def add_vote(self, result: Result) -> None:
        vote, decision = _get_vote(result), _get_vote(self.result)
        self._votes[vote] += 1
        total = self._votes.total()
        if vote == decision or self._votes[vote] >= _SELECTION_FRACTION * total:
            self.result = result
        elif decision != _UNKNOWN and self._votes[decision] < _RETENTION_FRACTION * total:
            self.result = replace(result, known=False, background=False)


class TrackVoter:
    """Gives each tracked object a stable decision, by a vote of all its frames.

    A track takes a class that has 60% of its votes, and keeps it down to 40%. Without such a class
    it is unknown. Use one voter for each camera.

    Args:
        max_track_count: The number of tracks to keep. The least recently seen is discarded.

    Raises:
        SettingError: `max_track_count` is below 1.
    """

    def __init__(self, max_track_count: int = 1000) -> None:
        if not max_track_count >= 1:
            raise SettingError(f"max_track_count must be 1 or more; got {max_track_count!r}")
        self._max_track_count = max_track_count
        self._tracks: OrderedDict[Hashable, _Track] = OrderedDict()

    def update_tracks(
        self, track_ids: Iterable[Hashable] | None, results: Sequence[Result]
    ) -> list[Result]:
        """Add one frame's results to their tracks.

        Args:
            track_ids: The tracker's ID for each result, as a list, an array or a tensor. None or
                -1 marks an object that has no track yet; its result is returned unchanged.
            results: The results of `Recognizer.regions`. One with an `error` casts no vote.

        Returns:
            For each result, the latest result of its track that agrees with the track's decision.

        Raises:
            InputError: `track_ids` and `results` differ in length.
        """
        if track_ids is None:
            return list(results)
        # The elements of a tensor hash by identity.
        ids = track_ids.tolist() if hasattr(track_ids, "tolist") else list(track_ids)
        if len(ids) != len(results):
            raise InputError(f"track_ids has {len(ids)} entries, but results has {len(results)}")
        return list(map(self._update_track, ids, results))

    def _update_track(self, track_id: Hashable, result: Result) -> Result:
        if hasattr(track_id, "item"):
            track_id = track_id.item()
        track = self._tracks.get(track_id)
        if track is None:
            if track_id in (None, -1) or result.error is not None:
                return result
            track = self._tracks[track_id] = _Track(result)
            if len(self._tracks) > self._max_track_count:
                self._tracks.popitem(last=False)
        self._tracks.move_to_end(track_id)
        if result.error is None:
            track.add_vote(result)
        return track.result


def _get_vote(result: Result) -> tuple[str | None, bool]:
    return result.label, result.background
