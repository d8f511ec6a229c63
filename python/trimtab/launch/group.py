"""A team of processes that meet at torch.distributed's store."""

import contextlib
import itertools
import json
import math
import os
import socket
import threading
import time
from datetime import timedelta
from typing import Any, NoReturn

from trimtab.engine import engine
from trimtab.errors import InputError, TrimtabError
from trimtab.launch import nccl, network
from trimtab.launch.meeting import meet
from trimtab.launch.team import T, Team
from trimtab.launch.watch import Watch
from trimtab.settings.launcher import RankInfo

import torch.distributed as dist  # isort: skip  # after the engine, which sets torch's environment


class Group(Team):
    def __init__(self, info: RankInfo, timeout: float) -> None:
        """Reaches the store. From here on, a failure of any rank ends all."""
        super().__init__()
        self.info = info
        self.native_collectives = False  # takes on Gloo the calls that NCCL gets
        self._subgroups: dict[tuple[int, int, bool, bool], engine.Communicator] = {}
        self._timeout = timeout
        self._rounds = itertools.count()
        self._meeting = meeting = meet(info, timeout)
        self._store = dist.PrefixStore(meeting.prefix, meeting.connection)
        own_connection = dist.PrefixStore(meeting.prefix, meeting.connection.clone())
        self._watch = Watch(own_connection, info, meeting.holder, self.last_actions)

    def connect(self, device: str) -> None:
        """Waits for all ranks to start, and connects each to the others."""
        info = self.info
        if self._store.add(f"joined/{info.rank}", 1) > 1:
            raise InputError(f"two processes have RANK={info.rank}; give each its own")
        own = f"{info.ranks} ranks, {info.local_ranks} on a node"
        if (first := self._store.compare_set("mesh", "", own).decode()) != own:
            raise InputError(f"started as one of {own}, but another as one of {first}")
        if not self._count_in("started", self._timeout):
            absent = [
                rank for rank in range(info.ranks) if not self._store.check([f"joined/{rank}"])
            ]
            raise TrimtabError(
                f"rank {', '.join(map(str, absent[:8]))} did not start within "
                f"{self._timeout:g} s; check the launcher's output, or raise ddp_timeout"
            )
        self._watch.all_started = True
        super().connect(device)
        self._choose_interface()
        if device == "cuda":
            nccl.configure()
        dist.init_process_group(
            "gloo" if device == "cpu" else "nccl",
            store=self._store,
            rank=info.rank,
            world_size=info.ranks,
            timeout=timedelta(seconds=self._timeout),
        )
        self._device = engine.Device[device]
        self.communicator = self.subgroup(info.ranks)

    def subgroup(
        self, size: int, stride: int = 1, apart: bool = False
    ) -> engine.Communicator | None:
        key = (size, stride, apart, self.native_collectives)
        if size > 1 and key not in self._subgroups:
            group, span = dist.group.WORLD, size * stride
            if size < self.info.ranks or apart:
                firsts = [rank for rank in range(self.info.ranks) if rank % span < stride]
                group, _ = dist.new_subgroups_by_enumeration(
                    [list(range(first, first + span, stride)) for first in firsts],
                    timeout=timedelta(seconds=self._timeout),
                )
            self._subgroups[key] = engine.Communicator(
                group.group_name, self._device, self._timeout, self.native_collectives
            )
            if wrong := self._subgroups[key].check(engine.DType.float32, 64):
                raise TrimtabError(
                    f"{wrong[0]} gives wrong numbers among {size} ranks; check the network, and "
                    "try another build of torch"
                )
        return self._subgroups.get(key)

    def _choose_interface(self) -> None:
        """Gloo would listen where the host's name points, which is often the loopback interface.

        The choice stays in the environment, for the groups that are made later.
        """
        own = network.source_for(self._meeting.ip)
        outer = [ip for ip in self.gather(own) if not network.is_loopback(ip)]
        if name := os.environ.get("GLOO_SOCKET_IFNAME"):
            known = [interface for _, interface in socket.if_nameindex()]
            if any(part.partition(":")[0] not in known for part in name.split(",")):
                raise InputError(
                    f"GLOO_SOCKET_IFNAME is {name}, but {socket.gethostname()} has the interfaces "
                    f"{', '.join(known)}; name one of them, or unset it"
                )
            return
        if outer and network.is_loopback(own):  # the first node, which has to face the others
            own = network.source_for(outer[0])
        if name := network.interface_of(own):
            os.environ["GLOO_SOCKET_IFNAME"] = name

    def _count_in(self, name: str, timeout: float = math.inf) -> bool:
        """Waits until all ranks have called this. A rank that dies is the watch's to notice."""
        deadline = time.monotonic() + timeout
        pause = 0.001
        count = self._store.add(name, 1)
        while count < self.info.ranks and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(2 * pause, 0.1)
            count = self._store.add(name, 0)
        return bool(count >= self.info.ranks)

    def gather(self, value: T) -> list[T]:
        number = next(self._rounds)
        name = f"gather/{number}"
        keys = [f"{name}/{rank}" for rank in range(self.info.ranks)]
        self._store.set(keys[self.info.rank], json.dumps(value))
        self._count_in(name)
        # All ranks are here, so all have read the round before.
        self._store.delete_key(f"gather/{number - 1}/{self.info.rank}")
        if self.leads:
            self._store.delete_key(f"gather/{number - 1}")
        return [json.loads(text) for text in self._store.multi_get(keys)]

    def post(self, step: int, value: Any) -> None:
        with contextlib.suppress(RuntimeError):  # a store that is gone is the watch's to notice
            self._store.set(f"posted/{self.info.rank}", json.dumps([step, value]))

    def posted(self, step: int) -> dict[int, Any]:
        others = [rank for rank in range(self.info.ranks) if rank != self.info.rank]
        keys = [f"posted/{rank}" for rank in others]
        found: dict[int, Any] = {}
        deadline = time.monotonic() + 2
        with contextlib.suppress(RuntimeError):
            while len(found) < len(others) and time.monotonic() < deadline:
                time.sleep(0.01)
                if self._store.check(keys):
                    posts = zip(others, map(json.loads, self._store.multi_get(keys)), strict=True)
                    found = {rank: value for rank, (of_step, value) in posts if of_step == step}
        return found

    def suspect_loss(self) -> None:
        threading.Thread(target=self._watch.inquire, daemon=True).start()

    def abort(self, error: BaseException) -> NoReturn:
        self._watch.fail(error)

    def leave(self) -> None:
        """Returns once all ranks have succeeded. Rank 0, which may hold the store, goes last."""
        self._count_in("succeeded")
        self._watch.stop()
        if self.leads:
            self._count_in("left", timeout=10)
        else:
            self._store.add("left", 1)
        self.communicator = None
        self._subgroups.clear()
        dist.destroy_process_group()
