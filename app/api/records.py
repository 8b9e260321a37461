"""What a node tells the window, the command line and programs."""

from typing import Literal

import msgspec

from ..errors import Failure
from ..protocol.devices import Device
from ..protocol.limits import DEFAULT_CACHE_BYTES
from .models import Endpoint, ListedModel, LoadedModel
from .report import Report

HISTORY_S = 60  # how far back the live figures go
GONE_S = 3.0  # without a post of its figures, a program has died
TEST_DRIVE = "a test drive"  # in place of a program's name

# Silent: the program is stopped, as in a debugger, while its machine still answers.
LeaseState = Literal["borrowing", "reconnecting", "paused", "silent"]
PoolState = LeaseState | Literal["lost", "ended"]


class Checked(msgspec.Struct, kw_only=True):
    """What this machine has found out for itself about a lender's device. Dates are seconds since 1970."""

    uuid: str
    device: str  # its id and name when it was last checked
    name: str
    flops: float | None = None  # of checked float32 work, by this machine's clock: a lower bound
    flops_here: float | None = None  # of this machine's CPU, in the same test drive
    measured: float | None = None
    doubt: str | None = None  # from that same test drive. It is no proof
    failure: str | None = None  # the latest, until the user dismisses it
    failed: float | None = None


class Peer(msgspec.Struct, kw_only=True):
    id: str | None  # None for a typed address that has never answered
    name: str
    address: str | None
    online: bool
    paired: bool
    rtt_ms: float | None = None
    rtt_p99_ms: float | None = None
    interface: str | None = None  # ours, on the path in use
    devices: list[Device] = []
    problem: str | None = None
    remembered: list[str] = []  # those of its addresses that were typed in
    checks: list[Checked] = []
    asleep: bool = False  # or off: it is paired, all is silent where it was, and it can be sent a wake-up
    by_group: bool = False  # of the pairing
    unpaired: bool = False  # its owner has ended the pairing
    unshared: bool = False  # it is there, and shares nothing

    def checked(self, device: Device) -> Checked | None:
        """Find a device's checks. A warning follows its id once its UUID is gone, so a new UUID does not shed it."""
        offered = {each.uuid for each in self.devices}
        for each in self.checks:
            if each.failure and each.device == device.id and each.uuid not in offered:
                return each
        return next((each for each in self.checks if each.uuid == device.uuid), None)


class Attached(msgspec.Struct):
    alias: str  # cuda:0, cuda:1, ... in the order of attaching
    peer: str
    peer_id: str
    device: str  # its id on the lender
    name: str
    online: bool


class Lease(msgspec.Struct):
    id: str
    peer: str
    device: str
    pid: int | None  # None while a model is uploaded, and on the owner's own server
    age_s: float
    connected: bool
    memory_used: int | None = None  # by its arrays and tensors, when its worker last had a moment to say
    state: LeaseState = "borrowing"
    model: str | None = None
    program: str | None = None
    idle_s: float = 0.0
    notice_s: float | None = None  # until it is ended, if it has been told so
    peer_id: str = ""  # of that pairing
    load: float | None = None  # per cent of the device
    memory_taken: int | None = None  # of the device, as its driver or the system measures it
    bytes_moved: int = 0  # both ways


class Loan(msgspec.Struct):
    """A lease, in the owner's record."""

    lease: str
    peer: str
    peer_id: str  # of that pairing
    device: str
    device_name: str
    started: float  # seconds since 1970
    ended: float | None = None
    outcome: str | None = None  # None while it runs
    model: str | None = None
    program: str | None = None
    turned_away: bool = False  # it never began, and `outcome` says why


class Total(msgspec.Struct):
    """One borrower's part of the owner's record."""

    peer: str
    peer_id: str
    leases: int = 0
    seconds: float = 0.0
    turned_away: int = 0


class Pairing(msgspec.Struct):
    id: str
    name: str
    role: Literal["lender", "borrower"]  # what the other machine is to this one
    kernels: bool | None = None  # whether a borrower may send kernels; None for a lender
    told: bool | None = None  # in answer to Unpair: whether a lender has heard
    by_group: bool = False


class Member(msgspec.Struct):
    id: str
    name: str
    admin: bool
    online: bool  # it is this machine, or shares and answers


class GroupInvitation(msgspec.Struct):
    id: str
    expires: float  # seconds since 1970
    uses: int | None  # that are left


class Group(msgspec.Struct):
    name: str
    state: Literal["admin", "member", "leaving", "out", "ended"]  # leaving: the admin has yet to hear
    members: list[Member]
    invitations: list[GroupInvitation]


class PoolDevice(msgspec.Struct, kw_only=True):
    """One device's part in the work of a pool, over all of its leases."""

    peer: str
    peer_id: str
    device: str  # its id on the lender
    name: str
    state: PoolState
    done: int  # tasks
    share: float  # of those that all of the pool's devices did
    busy_s: float


class PoolFigures(msgspec.Struct, kw_only=True):
    id: str
    program: str
    running: bool  # whether it holds a lease
    total: int  # tasks so far
    finished: int
    wall_s: float
    devices: list[PoolDevice]


class Status(msgspec.Struct, kw_only=True):
    name: str
    id: str
    pid: int
    addresses: list[str]
    port: int | None  # None while nothing is shared
    shared: list[Device]
    attached: list[Attached]
    leases: list[Lease]
    pairings: list[Pairing]
    problem: str | None = None  # why stored shares are not on offer
    missing: list[str] = []  # the UUIDs of shared GPUs that the driver no longer lists
    pools: list[PoolFigures] = []  # this machine's. One that has ended stays until a program next borrows
    identity_problem: str | None = None  # this home is a copy, or has one
    closing: dict[str, float | None] = {}  # by UUID: seconds until a share ends, or None for when its work is done


class Exchange(msgspec.Struct):
    """A pairing exchange, as one of its two screens shows it."""

    id: str
    peer: str
    address: str
    state: Literal["starting", "asking", "waiting", "paired", "failed"] = "starting"  # asking: this person's turn
    code: str | None = None  # only on the borrower's side
    peer_id: str | None = None
    failure: Failure | None = None
    new: bool = True  # False if the two were paired already
    mutual: bool = False
    group: str | None = None  # the one that is joined, in place of pairing

    @property
    def over(self) -> bool:
        return self.state in ("paired", "failed")


class Sample(msgspec.Struct, array_like=True, gc=False):
    """One round of probes."""

    age_s: float
    median_ms: float
    p99_ms: float
    utilization: float | None
    memory_used: int | None


class Traffic(msgspec.Struct, array_like=True):
    """Rates per second, over all of this machine's programs that use one device."""

    age_s: float
    bytes_up: float
    bytes_down: float
    ops: float
    waits: float


class PoolShare(msgspec.Struct):
    """One lease's part in the work of a pool."""

    id: str  # the pool's
    done: int  # tasks finished on this lease
    busy_s: float  # spent in them
    total: int  # tasks given to the whole pool so far
    finished: int  # of those, ended on any device


class Activity(msgspec.Struct):
    """What this machine's programs are doing with one borrowed device."""

    peer_id: str
    device: str
    program: str  # the newest one, which `lease` and `report` are also of
    lease: str
    running: int  # how many
    report: Report
    traffic: list[Traffic]
    state: LeaseState = "borrowing"
    pool: PoolShare | None = None
    pid: int | None = None
    left_s: float | None = None  # for its link to come back
    whole_run: bool = False  # the report is on all of a `neargpu run`, and not on this lease alone


class Trial(msgspec.Struct, kw_only=True):
    """What a test drive measured. A figure is None until its turn has come."""

    peer_id: str
    device: str
    label: str  # NAME on PEER
    round_trip_ms: float | None = None  # the link's own part of a wait
    wait_median_ms: float | None = None
    wait_p99_ms: float | None = None
    up_bytes_per_s: float | None = None
    down_bytes_per_s: float | None = None
    matmul_size: int | None = None
    matmul_here_s: float | None = None
    known_answers: int | None = None  # results of exact operations that were right, bit for bit
    no_known_answers: str | None = None  # why, if there were none to ask
    checked_flops: float | None = None  # as in Checked
    challenge_size: int | None = None  # the side of the matrices that gave that speed
    spot_checks: int | None = None  # rows of that work that were computed again here
    doubt: str | None = None  # about the lender's account of its own time. It is no proof
    failure: str | None = None  # the check that ended this drive
    warning: str | None = None  # an earlier failure that still stands, or trouble in storing the speed


class Installation(msgspec.Struct):
    """The latest attempt to install a GPU's engines."""

    device: str
    state: Literal["running", "done", "failed", "cancelled"]
    step: str  # what is under way, or how it ended
    share: float | None = None  # of the step, where it is a download


class Preferences(msgspec.Struct, kw_only=True):
    """The node's settings, and what they can be chosen from."""

    name: str
    port: int
    interfaces: list[str]  # empty for all
    worker_python: str | None
    available: dict[str, list[str]]  # each interface's addresses
    confined_to: str | None  # NEARGPU_INTERFACE, which overrides `interfaces`
    cache_size: int = DEFAULT_CACHE_BYTES  # for each borrower; 0 if there is no upload cache
    llama_server: str | None = None


class CacheUse(msgspec.Struct):
    """One borrower's part of the upload cache."""

    peer: str
    peer_id: str
    size: int
    arrays: int
    models: int = 0


class Kept(msgspec.Struct):
    """What a lender's upload cache holds of this machine's."""

    peer: str
    peer_id: str
    size: int | None = None
    arrays: int | None = None
    problem: str | None = None  # why that is not known
    models: int | None = None


class Finding(msgspec.Struct):
    """One line of a diagnosis."""

    code: str  # stable, for programs
    level: Literal["ok", "hint", "problem"]
    text: str
    command: str | None = None  # that mends it. `text` says where to run it


class Snapshot(msgspec.Struct):
    time: float  # seconds since 1970, which every age counts back from
    status: Status
    gpus: list[Device]
    peers: list[Peer]
    requests: list[Exchange]
    samples: dict[str, list[Sample]]  # by PEER ID/DEVICE
    activity: list[Activity]
    trials: list[Trial]
    installation: Installation | None
    models: list[ListedModel] = []
    loaded: list[LoadedModel] = []
    endpoint: Endpoint | None = None
    groups: list[Group] = []
