"""What the window, the command line and programs ask of their own node."""

from typing import Any, Generic, TypeVar, get_args

import msgspec

from ..protocol.devices import Device
from ..protocol.limits import GROUP_INVITATION_MINUTES, INVITATION_MINUTES
from .models import AddedModel, Endpoint, ListedModel, LoadedModel
from .records import (
    Attached,
    CacheUse,
    Checked,
    Exchange,
    Finding,
    Group,
    Installation,
    Kept,
    LeaseState,
    Loan,
    Pairing,
    Peer,
    PoolShare,
    Preferences,
    Snapshot,
    Status,
    Trial,
)
from .report import Report

CONTROL_VERSION = 1
CHAT_PATH = f"/v{CONTROL_VERSION}/chat"  # takes and answers what OpenAI's chat completions do

T = TypeVar("T")


class Action(msgspec.Struct, Generic[T]):
    """A request to the node, answered with a T. It is posted as JSON to `path()`."""

    @classmethod
    def path(cls) -> str:
        return f"/v{CONTROL_VERSION}/{cls.__name__}"

    @classmethod
    def answer_type(cls) -> Any:
        return get_args(vars(cls)["__orig_bases__"][0])[0]


class GetStatus(Action[Status]):
    settled: bool = False  # first wait for fresh probes


class GetGpus(Action[list[Device]]):
    pass


class GetPeers(Action[list[Peer]]):
    pass


class GetRequests(Action[list[Exchange]]):
    pass


class GetSnapshot(Action[Snapshot]):
    watching: bool = True  # someone sees the figures, so they are worth brisk probes and a history


class GetPreferences(Action[Preferences]):
    pass


class ChangePreferences(Action[Preferences]):
    """Changes the settings. None leaves one as it is, and an empty value restores its default."""

    name: str | None = None
    port: str | None = None
    interfaces: list[str] | None = None
    worker_python: str | None = None
    cache_size: str | None = None
    llama_server: str | None = None


class GetCache(Action[list[CacheUse]]):
    pass


class ClearCache(Action[list[CacheUse]]):
    """Empties the upload cache here, and is answered with what it held."""

    peer: str | None = None


class GetKept(Action[list[Kept]]):
    pass


class ClearKept(Action[Kept]):
    """Has a lender delete what it keeps of this machine's, and is answered with what it held."""

    peer: str


class SettleIdentity(Action[None]):
    """Keeps or replaces a copied home's identity. For a `new` one the node restarts, just after it has answered."""

    new: bool


class Diagnose(Action[list[Finding]]):
    peer: str | None = None


class InstallEngines(Action[Installation]):
    device: str | None = None
    only: list[str] = msgspec.field(default_factory=list)  # these engines, of those that it lacks


class GetInstallation(Action[Installation | None]):
    pass


class CancelInstallation(Action[None]):
    pass


class Share(Action[Device]):
    """Offers a device, on terms as people type them. None leaves one as it is; an empty one restores its default."""

    device: str | None = None
    memory: str | None = None
    port: int | None = None
    tied_to: int | None = None  # a process whose end is also that of the share
    leases: str | None = None
    host_memory: str | None = None
    compute: str | None = None
    pause_for_owner: bool | None = None
    agree: list[str] = msgspec.field(default_factory=list)  # the gaps in the sandbox that the owner has been told of
    server: str | None = None
    server_models: list[str] | None = None
    away: str | None = None
    idle: str | None = None
    hours: str | None = None
    group: bool | None = None


class GetLoans(Action[list[Loan]]):
    """Lists this machine's loans, the newest first."""

    count: int | None = None
    turned_away: bool = False  # list those among them
    since: float = 0.0  # leave out those that had ended by then, in seconds since 1970


class Unshare(Action[list[str]]):
    """Stops sharing at once. With `after_s` or `drain` it admits nobody new, and stops when its programs are done."""

    device: str | None = None
    after_s: float | None = None  # at the latest, and they are told so
    drain: bool = False


class EndLease(Action[None]):
    lease: str


class Invite(Action[str]):
    minutes: int = INVITATION_MINUTES
    mutual: bool = False


class AnswerRequest(Action[Exchange]):
    request: str
    code: str | None  # None declines


class AddAddress(Action[Peer]):
    address: str


class ForgetAddress(Action[None]):
    address: str


class StartPairing(Action[Exchange]):
    peer: str  # or an invitation
    mutual: bool = False


class Wake(Action[Peer]):
    """Sends a paired lender a wake-up, and waits for it."""

    peer: str | None = None  # the first attached one by default


class GetGroups(Action[list[Group]]):
    pass


class CreateGroup(Action[Group]):
    name: str


class InviteToGroup(Action[str]):
    group: str | None = None  # None is this machine's only one, here and below
    minutes: int = GROUP_INVITATION_MINUTES
    uses: int | None = None


class WithdrawInvitations(Action[int]):
    group: str | None = None
    invitation: str | None = None  # its text or its id; None for all


class JoinGroup(Action[Exchange]):
    peer: str  # the admin, or an invitation
    group: str | None = None


class RemoveMember(Action[str]):
    peer: str
    group: str | None = None


class LeaveGroup(Action[Group]):
    group: str | None = None
    end: bool = False  # an admin's leaving ends the group, and must say so


class GetPairing(Action[Exchange]):
    exchange: str


class ConfirmPairing(Action[Exchange]):
    exchange: str
    confirmed: bool  # False cancels


class Unpair(Action[Pairing]):
    peer: str


class PermitKernels(Action[Pairing]):
    peer: str
    allowed: bool


class Attach(Action[Attached]):
    target: str


class Detach(Action[list[Attached]]):
    target: str | None = None


class DismissWarnings(Action[list[Checked]]):
    """Drops the warnings about a target, and is answered with the records that had one, as they were."""

    target: str


class PostFigures(Action[None]):
    lease: str
    peer_id: str
    device: str
    program: str
    running: bool
    report: Report
    state: LeaseState = "borrowing"
    pool: PoolShare | None = None
    pid: int | None = None
    lost: bool = False  # it is over, and the program did not close it
    working: bool = False  # it is inside a call, such as a long wait
    left_s: float | None = None  # for its link to come back
    run: str | None = None  # the `neargpu run` that it is beneath
    run_report: Report | None = None  # on that whole command so far


class PostSummary(Action[None]):
    """Gives the report that `neargpu run` has ended with, so that the panel shows the very same."""

    run: str
    report: Report


class PostTrial(Action[None]):
    trial: Trial


class GetModels(Action[list[ListedModel]]):
    pass


class GetLoaded(Action[list[LoadedModel]]):
    pass


class AddModel(Action[None]):
    model: AddedModel


class RemoveModel(Action[AddedModel]):
    name: str


class UnloadModel(Action[list[LoadedModel]]):
    name: str | None = None


class SetEndpoint(Action[Endpoint]):
    """None leaves a setting as it is."""

    on: bool = True
    port: int | None = None
    new_key: bool = False
    needs_key: bool | None = None
    origins: list[str] | None = None


class Quit(Action[None]):
    pass
