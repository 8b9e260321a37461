"""The node: puts lending and borrowing together behind the control API, and runs until told to stop."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from ..api import actions, records
from ..broker.listener import bind
from ..broker.local import LocalLending
from ..broker.sharing import Sharing
from ..broker.twins import renew_identity
from ..discovery.interfaces import Network, confinement
from ..discovery.neighbourhood import Neighbourhood
from ..errors import BadInput, NotShared, UnknownPeer
from ..protocol.addresses import ambiguous, matching, on_link, peer_id
from ..store.choices import Choices
from ..store.groups import StoredGroups
from ..store.identity import load_identity
from ..store.models import Models, StoredEndpoint
from ..store.pairings import Borrower, Lender, Pairings
from ..store.running import sole_node
from ..store.settings import Settings
from ..system import allow_descriptors, on_end_of_input, on_termination
from ..system.event_loop import new_event_loop
from ..text import plain_text
from . import doctor, preferences
from .awake import QUIET_S, keep_awake
from .borrowing.activity import Activities
from .borrowing.attachments import Attachments
from .borrowing.groups import GroupMember
from .borrowing.kept import KeptByLenders
from .borrowing.pairing import BorrowerPairing
from .control_server import Handlers, serving_control
from .models.endpoint import EndpointServer
from .models.openai import OpenAi
from .models.replies import guarded
from .models.router import Router

_DESCRIPTORS = 8192  # for every connection that the limits allow at once
_HOME_S = 1.0  # between looks at whether its home is still there

log = logging.getLogger(__name__)


class Node:
    def __init__(self, home: Path, settings: Settings) -> None:
        identity = load_identity(home)
        self._home = home
        self._id = peer_id(identity.fingerprint)
        self._settings = settings
        self._network = Network(settings.interfaces)
        self._neighbourhood = Neighbourhood(home, identity.fingerprint, self._network)
        self._sharing = Sharing(home, settings, identity, self._network, self._neighbourhood.mdns)
        self._local = LocalLending(home, identity, self._sharing.catalog)
        self._attachments = Attachments(home, self._neighbourhood, self._local)
        self._kept = KeptByLenders(home, self._neighbourhood)
        self._pairing = BorrowerPairing(
            home, settings, self._neighbourhood, self._attachments, self._kept, self._sharing.pairing, identity.signer
        )
        self._sharing.pairing.on_mutual = self._neighbourhood.reload
        self._groups = GroupMember(self._sharing, self._neighbourhood, self._pairing)
        self._activities = Activities()
        self._models = Router(home, self._attachments.places, self._attachments.wake_sleepers)
        self._endpoint = EndpointServer(home, self._models)
        self._stopping = asyncio.Event()
        self.wants_new_identity = False

    async def run(self, orphaned: Future[None], has_home: Callable[[], bool]) -> None:
        loop = asyncio.get_running_loop()
        on_termination(loop, self._stopping.set)
        orphaned.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(self._stopping.set))
        await self._attachments.restore()
        async with asyncio.TaskGroup() as tasks:
            parts = [tasks.create_task(self._neighbourhood.run()), tasks.create_task(self._sharing.run())]
            parts += [tasks.create_task(self._stop_unless(has_home)), tasks.create_task(self._kept.keep_telling())]
            parts += [tasks.create_task(self._groups.run()), tasks.create_task(keep_awake(self._has_work))]
            await self._endpoint.restore()
            chat = guarded(OpenAi(self._models).passing("/v1/chat/completions"))
            async with serving_control(self._home, self._handlers(), chat):
                log.info("%s is running (id %s). Stop it with `neargpu quit`.", self._sharing.name, self._id)
                await self._stopping.wait()
            await self._endpoint.stop()
            await self._models.close()
            await self._local.close()
            for part in reversed(parts):  # borrowers hear why before mDNS goes quiet
                part.cancel()
                await asyncio.wait([part])

    async def _stop_unless(self, has_home: Callable[[], bool]) -> None:
        """No command could find a node that has lost its home, so nobody could take its shares back."""
        while has_home():  # noqa: ASYNC110 (asyncio cannot watch a file)
            await asyncio.sleep(_HOME_S)
        log.warning("%s has been deleted or replaced, so this node stops.", self._home)
        self._stopping.set()

    def _has_work(self) -> bool:
        """A lease whose borrower has vanished counts, since it would be lost if that came back to a sleeping lender."""
        lends = any(lease.away or lease.idle_s < QUIET_S for lease in self._sharing.leases.running)
        borrows = time.monotonic() - self._activities.worked_at < QUIET_S
        return lends or borrows or any(model.requests for model in self._models.loaded())

    def _handlers(self) -> Handlers:
        sharing, attachments, pairing, groups = self._sharing, self._attachments, self._pairing, self._groups
        return {
            actions.GetStatus: lambda asked: self._status(asked.settled),
            actions.GetGpus: lambda _: sharing.catalog.devices(with_engines=True),
            actions.GetPeers: lambda _: self._peers(),
            actions.GetRequests: lambda _: sharing.pairing.exchanges.records(),
            actions.GetSnapshot: lambda asked: self._snapshot(asked.watching),
            actions.GetPreferences: lambda _: preferences.shown(self._settings),
            actions.ChangePreferences: lambda asked: preferences.change(self._home, self._settings, sharing, asked),
            actions.Diagnose: lambda asked: self._diagnose(asked.peer),
            actions.InstallEngines: lambda asked: self._install(asked),
            actions.GetInstallation: lambda _: sharing.engine_manager.installer.latest,
            actions.CancelInstallation: lambda _: sharing.engine_manager.installer.cancel(),
            actions.Share: sharing.share,
            actions.Unshare: lambda asked: (
                sharing.wind_down(asked) if asked.drain or asked.after_s else sharing.unshare(asked.device)
            ),
            actions.EndLease: lambda asked: sharing.end_lease(asked.lease),
            actions.GetLoans: lambda asked: sharing.leases.loans(asked.count, asked.turned_away, asked.since),
            actions.GetCache: lambda _: sharing.caches.listed(),
            actions.ClearCache: lambda asked: sharing.caches.clear(asked.peer),
            actions.GetKept: lambda _: self._kept.listed(),
            actions.ClearKept: lambda asked: self._kept.clear(asked.peer),
            actions.SettleIdentity: lambda asked: self._settle_identity(asked.new),
            actions.Invite: lambda asked: self._invite(asked),
            actions.AnswerRequest: lambda asked: sharing.pairing.answer(asked.request, asked.code),
            actions.AddAddress: lambda asked: attachments.add_address(asked.address),
            actions.ForgetAddress: lambda asked: attachments.forget_address(asked.address),
            actions.StartPairing: lambda asked: pairing.start(asked.peer, asked.mutual),
            actions.Wake: lambda asked: attachments.wake(asked.peer),
            actions.GetGroups: lambda _: self._fresh_groups(),
            actions.CreateGroup: lambda asked: groups.create(asked.name),
            actions.InviteToGroup: lambda asked: groups.invite(asked.group, asked.minutes, asked.uses),
            actions.WithdrawInvitations: lambda asked: groups.withdraw(asked.group, asked.invitation),
            actions.JoinGroup: lambda asked: groups.join(asked.peer, asked.group),
            actions.RemoveMember: lambda asked: groups.remove(asked.peer, asked.group),
            actions.LeaveGroup: lambda asked: groups.leave(asked.group, asked.end),
            actions.GetPairing: lambda asked: pairing.exchanges.get(asked.exchange).record,
            actions.ConfirmPairing: lambda asked: pairing.confirm(asked.exchange, asked.confirmed),
            actions.Unpair: lambda asked: self._unpair(asked.peer),
            actions.PermitKernels: lambda asked: _shown(sharing.permit_kernels(asked.peer, asked.allowed)),
            actions.Attach: lambda asked: attachments.attach(asked.target),
            actions.Detach: lambda asked: self._detach(asked.target),
            actions.DismissWarnings: lambda asked: asyncio.to_thread(attachments.dismiss, asked.target),
            actions.PostFigures: self._activities.post,
            actions.PostSummary: self._activities.sum_up,
            actions.PostTrial: lambda asked: self._activities.trials.appendleft(asked.trial),
            actions.GetModels: lambda _: self._models.listed(afresh=True),
            actions.GetLoaded: lambda _: self._models.loaded(),
            actions.AddModel: lambda asked: self._models.add(asked.model),
            actions.RemoveModel: lambda asked: self._models.remove(asked.name),
            actions.UnloadModel: lambda asked: self._models.unload(asked.name),
            actions.SetEndpoint: self._endpoint.change,
            actions.Quit: lambda _: self._stopping.set(),
        }

    async def _status(self, settled: bool) -> records.Status:
        if settled:
            await self._sharing.catalog.devices(with_engines=True)
            if self._attachments.attached():
                await self._neighbourhood.settle()
        lenders, borrowers = self._neighbourhood.lenders, self._sharing.pairing.borrowers
        return records.Status(
            name=self._sharing.name,
            id=self._id,
            pid=os.getpid(),
            addresses=[str(address) for address in self._sharing.advertising.addresses]
            or self._network.recent_addresses(),
            port=self._sharing.advertising.port,
            shared=await self._sharing.shared(),
            attached=self._attachments.attached(),
            leases=await self._sharing.leases.listed(),
            pairings=[*map(_shown, lenders), *map(_shown, borrowers)],
            problem=self._sharing.advertising.problem
            or (self._network.problem if self._sharing.advertising.port else None),
            missing=await self._sharing.catalog.missing(),
            pools=self._activities.pools({lender.id: lender.name for lender in lenders}),
            identity_problem=self._sharing.twins.notice,
            closing=self._sharing.closing,
        )

    def _settle_identity(self, new: bool) -> None:
        if new:
            self.wants_new_identity = True
            self._stopping.set()
        else:
            self._sharing.twins.keep()

    async def _peers(self) -> list[records.Peer]:
        await self._neighbourhood.settle()
        return await self._attachments.peers()

    async def _fresh_groups(self) -> list[records.Group]:
        if self._groups.listed():
            await self._neighbourhood.settle()
        return self._groups.listed()

    async def _snapshot(self, watching: bool) -> records.Snapshot:
        if watching:
            self._neighbourhood.watch()
        return records.Snapshot(
            status=await self._status(settled=False),
            gpus=await self._sharing.catalog.devices(),
            time=time.time(),
            peers=await self._attachments.peers(),
            requests=self._sharing.pairing.exchanges.records(),
            samples=self._neighbourhood.samples() if watching else {},
            activity=self._activities.listed() if watching else [],
            trials=list(self._activities.trials),
            installation=self._sharing.engine_manager.installer.latest,
            models=await self._models.listed() if watching else [],
            loaded=self._models.loaded(),
            endpoint=self._endpoint.shown(),
            groups=self._groups.listed(),
        )

    async def _diagnose(self, peer: str | None) -> list[records.Finding]:
        if peer is not None:
            return await doctor.examine_peer(self._neighbourhood, peer)
        await self._sharing.catalog.examined(None)
        status, devices = await self._status(settled=False), await self._sharing.catalog.devices()
        core = interpreter.core if (interpreter := self._sharing.engine_manager.interpreter) else None
        return await doctor.examine_machine(self._neighbourhood, self._network, status, devices, core)

    async def _install(self, asked: actions.InstallEngines) -> records.Installation:
        return await self._sharing.engine_manager.install(
            await self._sharing.catalog.examined(asked.device), asked.only
        )

    def _detach(self, target: str | None) -> list[records.Attached]:
        detached = self._attachments.detach(target)
        self._models.drop_detached()
        return detached

    async def _invite(self, asked: actions.Invite) -> str:
        await self._sharing.catalog.devices(with_engines=True)  # stored shares return just after this
        await asyncio.to_thread(self._network.addresses)
        if not self._sharing.advertising.addresses:
            nothing = "Nothing is shared, so nobody could pair. Click Share, or run `neargpu share`."
            raise NotShared(self._sharing.advertising.problem or nothing)
        addresses = [on_link(each, "") for each in self._sharing.advertising.addresses]
        return str(self._sharing.pairing.invite(addresses, asked.minutes, asked.mutual))

    async def _unpair(self, text: str) -> records.Pairing:
        pairings = Pairings.load(self._home)
        known: list[Lender | Borrower] = [*pairings.lenders, *pairings.borrowers]
        if not (found := matching(known, text)):
            if member := self._groups.fellow(text):  # with which the group would pair this machine yet
                self._groups.keep_apart(member.fingerprint)
                return records.Pairing(member.id, member.name, "borrower", by_group=True)
            names = ", ".join(each.name for each in known) or "nobody"
            raise UnknownPeer(f"This machine is not paired with {text!r}. It is paired with: {names}.")
        if len({each.fingerprint or each.id for each in found}) > 1:
            raise ambiguous(text, (f"{shown.name} ({shown.id}), a {shown.role}" for shown in map(_shown, found)))
        shown, machine = _shown(found[0]), found[0].fingerprint
        try:
            self._groups.keep_apart(machine)
        finally:  # one machine's two ways end together; the borrower first, since a lender may be slow to answer
            for pairing in reversed([each for each in known if each.fingerprint == machine] if machine else found):
                if isinstance(pairing, Lender):
                    shown.told = await self._pairing.unpair(pairing)
                    self._models.drop_detached()
                else:
                    await self._sharing.unpair(pairing)
        return shown


def _shown(pairing: Lender | Borrower) -> records.Pairing:
    if isinstance(pairing, Lender):
        return records.Pairing(pairing.id, pairing.name, "lender", by_group=pairing.by_group)
    return records.Pairing(pairing.id, pairing.name, "borrower", pairing.kernels, by_group=pairing.by_group)


def serve(home: Path, name: str | None, port: int | None, background: bool, tied: bool) -> None:
    """Run a node. A name or a port is stored for later runs. A `tied` node stops when its standard input ends."""
    confinement()
    allow_descriptors(_DESCRIPTORS)
    with sole_node(home) as has_home:
        settings, shares = Settings.load(home), Choices.load(home).shares
        for kind in (Pairings, StoredGroups, Models, StoredEndpoint):
            kind.load(home)
        if name is not None and not plain_text(name):
            raise BadInput("A name needs at least one visible character. Try --name den-pc.")
        stored = settings.name, settings.port
        settings.name = settings.name if name is None else plain_text(name)
        settings.port = settings.port if port is None else port
        # Someone at a terminal hears of a taken port at once. In the background the node keeps trying.
        if port is not None or (shares and not background):
            bind(confinement(), settings.port).close()
        if (settings.name, settings.port) != stored or not (home / Settings.FILE).exists():
            settings.save(home)
        orphaned = Future[None]()
        if tied:
            on_end_of_input(lambda: orphaned.set_result(None))
        while True:
            with asyncio.Runner(loop_factory=new_event_loop) as runner:
                if not runner.run(_run(home, settings, orphaned, has_home)):
                    return
            renew_identity(home)


async def _run(home: Path, settings: Settings, orphaned: Future[None], has_home: Callable[[], bool]) -> bool:
    """Return whether to run again, with a new identity."""
    node = Node(home, settings)
    await node.run(orphaned, has_home)
    return node.wants_new_identity
