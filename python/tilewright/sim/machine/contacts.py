"""Which clusters of a launch meet in global memory, at an atomic or a flag."""

from __future__ import annotations

import collections

from tilewright.sim.machine.memory import Region
from tilewright.sim.ptx.types import Array
from tilewright.sim.report import Dim3


class Contacts:
    def __init__(self) -> None:
        self._accesses: list[tuple[Dim3, Region, Array]] = []
        # Of each cluster that has finished.
        self.steps: dict[Dim3, int] = {}

    def add(self, cluster: Dim3, region: Region, starts: Array) -> None:
        self._accesses.append((cluster, region, starts))

    def representatives(self) -> set[Dim3]:
        """The clusters of one group of each kind, such as one tile of a split-K product.

        A group is the clusters that meet. Groups whose clusters took the same steps are of a kind.
        """
        parents = {cluster: cluster for cluster in self.steps}

        def root(cluster: Dim3) -> Dim3:
            while parents[cluster] != cluster:
                parents[cluster] = parents[parents[cluster]]
                cluster = parents[cluster]
            return cluster

        firsts: dict[tuple[Region, int], Dim3] = {}
        for cluster, region, starts in self._accesses:
            for other in {firsts.setdefault((region, at), cluster) for at in set(starts.tolist())}:
                parents[root(cluster)] = root(other)
        groups = collections.defaultdict(list)
        for cluster in sorted(self.steps):
            groups[root(cluster)].append(cluster)
        kinds = {tuple(map(self.steps.get, group)): group for group in groups.values()}
        return {cluster for group in kinds.values() for cluster in group}
