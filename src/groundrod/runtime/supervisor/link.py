"""The connection between the supervisors of one launch, which a launcher starts for each rank.

Each further rank's supervisor reports to rank 0's, which answers. So one rank's end reaches all,
whatever the launcher and the backend do, and before the ranks have met too. Only JSON is sent.
"""

import json
import socket
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from io import BufferedIOBase

from pydantic import TypeAdapter

from ..common.collectives import Wait
from ..common.planning.cluster import Cluster
from ..common.project import PACKAGE
from ..common.protocol.messages import Blame
from .suspects import Suspect

SECONDS_BETWEEN_REPORTS = 0.5
_FIRST_PORT, _PORTS, _PORTS_FOR_A_LAUNCH = 10_000, 5000, 4
_SECONDS_TO_CONNECT, _LONGEST_LINE = 2, 2**24


@dataclass(frozen=True)
class Failure:
    problem: str
    fix: str | None
    is_refusal: bool
    blame: Blame
    exit_code: int
    step: int | None = None


@dataclass(frozen=True)
class Report:
    """How a further rank stands."""

    rank: int
    host: str = field(default_factory=socket.gethostname)
    busy: int = 0  # grows while it does something slow, for which the others may have to wait
    suspect: Suspect | None = None  # once it has stalled
    stuck: Wait | None = None
    mismatched: str | None = None  # the line at which torch has found a wrong collective
    failure: Failure | None = None
    stopped: bool = False  # before its work was done
    finished: bool = False


@dataclass(frozen=True)
class Answer:
    """How the run stands."""

    busy: int = 0
    exit_code: int | None = None  # once it is over
    cause: str | None = None
    remote: str | None = None  # once rank 0 has the remote run: its token, or empty if it is new


_REPORT, _ANSWER = TypeAdapter(Report), TypeAdapter(Answer)


def _ports(cluster: Cluster) -> range:
    """They follow from the port at which the ranks meet, which no other launch on that host has."""
    first = _FIRST_PORT + cluster.port * _PORTS_FOR_A_LAUNCH % _PORTS
    return range(first, first + _PORTS_FOR_A_LAUNCH)


def _greeting(cluster: Cluster) -> bytes:
    return f"{PACKAGE}: {cluster.processes} ranks at {cluster.port}\n".encode()


def _send(stream: BufferedIOBase, line: bytes) -> None:
    stream.write(line.rstrip(b"\n") + b"\n")
    stream.flush()


def _line(message: Report | Answer) -> bytes:
    """A file's name in an error may be no valid text."""
    return json.dumps(asdict(message), ensure_ascii=False).encode(errors="replace")


class Hub:
    """Rank 0's end. Its dictionaries are by rank, and are filled by a thread for each."""

    def __init__(self, cluster: Cluster) -> None:
        self.answer = Answer()
        self.reports: dict[int, Report] = {}
        self.counts: dict[int, int] = {}  # of the reports
        self.told: set[int] = set()  # that the run is over
        self.gone: set[int] = set()
        self._cluster, self._connections = cluster, list[socket.socket]()
        both = cluster.nodes > 1 and socket.has_dualstack_ipv6()
        host, family = (
            "" if cluster.nodes > 1 else "127.0.0.1",
            socket.AF_INET6 if both else socket.AF_INET,
        )
        for port in (*_ports(cluster), 0):  # the others learn of the last when the ranks meet
            with suppress(OSError):
                self._server = socket.create_server(
                    (host, port), family=family, backlog=cluster.processes, dualstack_ipv6=both
                )
                break
        self.address: tuple[str, int] = host or socket.gethostname(), self._server.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                self._connections.append(connection := self._server.accept()[0])
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        rank = None
        with suppress(OSError, ValueError), connection, connection.makefile("rwb") as stream:
            _send(stream, _greeting(self._cluster))
            while report := _REPORT.validate_json(stream.readline(_LONGEST_LINE)):
                is_new = report.rank not in self.reports  # or else it is of the next launch
                if rank is None and not (is_new and 0 < report.rank < self._cluster.processes):
                    return
                rank, answer = report.rank, self.answer
                self.counts[rank], self.reports[rank] = self.counts.get(rank, 0) + 1, report
                _send(stream, _line(answer))
                if answer.exit_code is not None:
                    self.told.add(rank)
        if rank is not None:
            self.gone.add(rank)

    def close(self) -> None:
        for each in (self._server, *self._connections):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()


class Spoke:
    """A further rank's end. It tries until it reaches rank 0's, and then reports from a thread."""

    def __init__(self, cluster: Cluster) -> None:
        host = cluster.first_host if cluster.nodes > 1 else "127.0.0.1"
        self.addresses = [(host, port) for port in _ports(cluster)]
        self.report, self.answer = Report(cluster.rank), Answer()
        self.count = 0  # of the answers
        self.is_closed = False  # by rank 0's
        self._greeting, self._wake = _greeting(cluster), threading.Event()
        self._over = False
        threading.Thread(target=self._connect, daemon=True).start()

    def update(self, now: bool = False, **changes: object) -> None:
        self.report = replace(self.report, **changes)  # type: ignore[arg-type]
        if now:
            self._wake.set()

    def close(self) -> None:
        self._over = True

    def _connect(self) -> None:
        while not (self.count or self._over):
            for address in self.addresses:
                with suppress(OSError, ValueError):
                    self._talk_to(address)
                if self.count:
                    break
            else:
                time.sleep(0.1)
        self.is_closed = True

    def _talk_to(self, address: tuple[str, int]) -> None:
        connection = socket.create_connection(address, _SECONDS_TO_CONNECT)
        with connection, connection.makefile("rwb") as stream:
            if stream.readline(len(self._greeting)) != self._greeting:
                return
            connection.settimeout(None)
            while not self._over:
                self._wake.clear()
                _send(stream, _line(self.report))
                self.answer = _ANSWER.validate_json(stream.readline(_LONGEST_LINE))
                self.count += 1
                self._wake.wait(SECONDS_BETWEEN_REPORTS if self.answer.exit_code is None else 0.1)
