"""Divides a request's queued units among nodes, by their speed and by the work that they have."""

import heapq

from .assignments import NodeLoad, RequestState


def shares(request: RequestState, loads: dict[int, NodeLoad], now: float) -> dict[int, int]:
    """How many of the queued units each node would run, if all were to end soonest.

    A round is one unit for each of a node's workers.
    """
    workers = {node: load.workers for node, load in loads.items() if load.workers}
    if len(workers) < 2:
        return dict.fromkeys(workers, request.queued)

    # A node that has shown nothing is taken to be like the others.
    measured = {node: request.seconds_a_unit(node) for node in workers}
    known = [seconds for seconds in measured.values() if seconds]
    usual = sum(known) / len(known) if known else 1.0
    round_seconds = {node: seconds or usual for node, seconds in measured.items()}
    free_in = {node: max(0.0, loads[node].busy_until - now) for node in workers}
    for chunk in request.in_flight:
        if not chunk.seconds and chunk.node in workers:
            free_in[chunk.node] += usual

    # First, all the rounds that surely end before the request's last one.
    units_a_second = sum(workers[node] / round_seconds[node] for node in workers)
    earliest_end = min(free_in.values()) + request.queued / units_a_second
    found, next_ends = {}, []
    for node, seconds in round_seconds.items():
        rounds = max(0, int((earliest_end - free_in[node]) / seconds))
        found[node] = rounds * workers[node]
        next_ends.append((free_in[node] + (rounds + 1) * seconds, node))

    # Then the rest, a round at a time, to the node on which it would end first.
    heapq.heapify(next_ends)
    left = request.queued - sum(found.values())
    while left > 0:
        end, node = next_ends[0]
        heapq.heapreplace(next_ends, (end + round_seconds[node], node))
        found[node] += min(left, workers[node])
        left -= workers[node]
    return found
