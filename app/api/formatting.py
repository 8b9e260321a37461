"""Puts measured figures into words, for the window and the command line alike. What is unknown says so."""

import time
from collections.abc import Iterable

from msgspec.structs import replace

from ..protocol.devices import Device
from ..sizes import format_size
from ..text import counted, plain_text
from .models import Endpoint, LoadedModel
from .records import Checked, Exchange, Loan, Pairing, PoolDevice, PoolFigures, Total, Trial
from .report import Report

MISSING_GPU = "A GPU that is shared is no longer listed by its driver. It will be lent again when it returns."
UNTOLD = "It did not answer, and is told when it is next seen. It then deletes what it keeps of this machine's."
NEW_IDENTITY = "A new identity forgets every pairing here, as a lender and as a borrower. The other machine keeps them."
PAIRING_ALLOWS = "Pairing lets it compute on whatever you share, whenever you share it, until you unpair."
GROUP_ALLOWS = (
    "In a group, every member may compute on whatever any member shares, this machine's shares too, with no further "
    "pairing. Its admin decides who is in it. `neargpu share --no-group` keeps a share from it."
)
PAIRING_WARNING = (
    "The lender can see the data that the borrower sends. Where the lender has no sandbox (Windows, macOS, an old "
    "Linux), a hostile borrower might take over the owner's account. Pair only with people you trust."
)
KERNELS_WARNING = (
    "Kernels are the borrower's own code, compiled on this machine and run on its GPU. They weaken the memory limit "
    "and the zeroing of memory: a kernel can take memory that is not counted, and may read what other programs left "
    "on the GPU. One that never ends can freeze a screen on that GPU. Allow them only for people you trust."
)

UNKNOWN = "–"
LOAN_COLUMNS = ("began", "peer", "id", "program", "device", "lasted", "end")

_SMALL_OVERHEAD = 0.25
GIGABIT_CABLE = 0.0004, 117e6  # a typical round trip through a switch, and what TCP carries of 1 Gbit/s


def milliseconds(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.{2 if value < 1 else 1 if value < 100 else 0}f} ms"


def megabytes(per_second: float) -> str:
    value = per_second / 1e6
    return f"{value:,.{1 if 0 < value < 10 else 0}f}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.0f} s"
    return f"{seconds // 60:.0f} min" if seconds < 7200 else f"{seconds // 3600:.0f} h"


def memory(device: Device) -> tuple[float | None, str]:
    """Return the share of memory in use, and the words for it."""
    used, total = device.memory_used, device.memory_total
    if used is None or not total:
        return None, "memory unknown"
    return (
        used / total,
        f"{f'{used / 2**30:.1f} of {format_size(total)}' if total >= 2**30 else format_size(used)} in use",
    )


def numbered(name: str, device_id: str, others: Iterable[Device]) -> str:
    """Tell a device from others of the same model on its machine."""
    twins = any(each.name == name and each.id != device_id for each in others)
    return f"{name} #{device_id.partition(':')[2]}" if twins else name


def usable(device: Device) -> str:
    """Say how much of a neighbour's device is free for this machine, within its owner's limit."""
    if (now := device.room) and now.memory is not None and now.most_memory is not None:
        lent = device.memory_limit or (device.is_gpu and device.memory_total) or now.most_memory
        return f"{format_size(now.memory)} of {format_size(lent)}"
    if limit := device.memory_limit:  # only a paired machine is told how much of that others hold
        return f"up to {format_size(limit if device.memory_free is None else min(limit, device.memory_free))}"
    if device.memory_total is None or device.memory_free is None:
        return UNKNOWN
    return f"{format_size(device.memory_free)} of {format_size(device.memory_total)}"


def load(device: Device) -> str:
    if device.utilization is None:
        return "load unknown"
    return f"{device.utilization:.0f}% busy" if device.utilization >= 0.5 else "idle"


def joined(*parts: str | None) -> str:
    return " · ".join(part for part in parts if part)


def loan_row(loan: Loan) -> tuple[str, ...]:
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(loan.started))
    lasted = UNKNOWN if loan.ended is None else duration(max(0.0, loan.ended - loan.started))
    device = loan.device_name if loan.device == "cpu" else f"{loan.device_name} ({loan.device})"
    device += f", for {plain_text(loan.model, 200)}" if loan.model else ""
    end = "Turned away: " * loan.turned_away + plain_text(loan.outcome or "Still running", 200)
    program = plain_text(loan.program or "") or UNKNOWN
    return (
        began,
        plain_text(loan.peer),
        loan.peer_id or UNKNOWN,
        program,
        device if loan.device else UNKNOWN,
        lasted,
        end,
    )


def totals(loans: Iterable[Loan]) -> list[Total]:
    """Sum a record up by borrower, the one who had the most time first. A lease with no recorded end adds no time."""
    found: dict[str, Total] = {}
    for loan in loans:
        total = found.setdefault(loan.peer_id or loan.peer, Total(loan.peer, loan.peer_id))
        total.leases += not loan.turned_away
        total.turned_away += loan.turned_away
        total.seconds += max(0.0, (loan.ended or (loan.started if loan.outcome else time.time())) - loan.started)
    return sorted(found.values(), key=lambda total: -total.seconds)


def request_words(request: Exchange) -> tuple[str, str]:
    """Say what a neighbour asks of the owner, and what that allows."""
    if request.group is not None:
        return f"asks to join {request.group}", "Joining lets it compute on whatever any member shares."
    both = " It also lends to this machine in return." * request.mutual
    return "asks to pair", PAIRING_ALLOWS + both


def room(device: Device) -> str:
    """Say whether a shared device can be had now."""
    if (now := device.room) is None:
        return {None: "unknown", True: "free", False: "full"}[device.has_room]
    places = f"{now.free_places} of {now.places} free" if now.free_places else "full"
    return ("paused" if device.paused else "closed" if now.closed else places) + f", {now.waiting} waiting" * bool(
        now.waiting
    )


def users(device: Device) -> list[str]:
    """Say who is on a shared device, who waits, and why nobody is let in."""
    if (now := device.room) is None:
        return []
    on, waiting = (
        ", ".join(
            f"{each.peer} ({', '.join(filter(None, [each.program, 'away' * each.away])) or 'a program'})"
            for each in some
        )
        for some in (now.users, now.queue)
    )
    lines = {f"On it: {on}": on, f"Waiting: {waiting}{', …' * (now.waiting > len(now.queue))}": now.waiting}
    return [
        line for line, applies in (lines | {f"Nobody is let in, because {now.closed}": now.closed}).items() if applies
    ]


def model_state(model: LoadedModel) -> str:
    where = f"{model.device_name} on {model.peer}"
    return {
        "starting": f"Asking {model.peer}",
        "uploading": f"Uploading {model.name} to {model.peer}",
        "loading": f"Loading {model.name} on {model.peer}",
        "ready": joined(f"On {where}", f"a context of {model.context:,} tokens" if model.context else None),
        "reconnecting": f"Reconnecting to {model.peer}",
        "paused": f"Paused while the owner of {model.peer} uses it",
    }[model.state]


def tokens_a_second(model: LoadedModel | None) -> str:
    return f"{model.tokens_per_s:,.1f} /s" if model and model.tokens_per_s else UNKNOWN


def first_token(model: LoadedModel | None) -> str:
    return f"{model.first_token_s * 1000:,.0f} ms" if model and model.first_token_s else UNKNOWN


def endpoint_rows(endpoint: Endpoint) -> dict[str, str]:
    rows = {
        "OpenAI base URL": endpoint.url,
        "Anthropic base URL": endpoint.anthropic_url,
        "API key": endpoint.api_key if endpoint.needs_key else "any",
        "Ollama host": endpoint.ollama_host,
        "Web pages let in": ", ".join(endpoint.origins),
    }
    return {title: value for title, value in rows.items() if value}


def unpaired(gone: Pairing) -> str:
    return f"Unpaired from {gone.name}." + (f" {UNTOLD}" if gone.told is False else "")


def speed(flops: float) -> str:
    value, unit = (flops / 1e12, "TFLOPS") if flops >= 1e12 else (flops / 1e9, "GFLOPS")
    return f"{value:,.{2 if value < 1 else 1 if value < 100 else 0}f} {unit}"


def date(moment: float | None) -> str:
    try:
        return UNKNOWN if moment is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))
    except (OverflowError, ValueError, OSError):
        return UNKNOWN


def failure_words(checked: Checked) -> str | None:
    if checked.failure is None:
        return None
    return f"A check failed on {date(checked.failed)}: it {checked.failure}. Do not rely on its results."


def doubt_words(doubt: str | None) -> str | None:
    return doubt and f"It may overstate its speed: it {doubt}. A busy lender or a stalled link can look the same."


def warnings(checked: Checked | None) -> list[str]:
    return [] if checked is None else [*filter(None, (failure_words(checked), doubt_words(checked.doubt)))]


def trial_rows(trial: Trial | None) -> dict[str, str | None]:
    """Return each figure's title, in the order of measuring, with its words once it is known."""
    trial = trial or Trial(peer_id="", device="", label="")

    def rate(per_second: float | None) -> str | None:
        return None if per_second is None else f"{megabytes(per_second)} MB/s"

    def matmul(seconds: float | None) -> str | None:
        if seconds is None or trial.matmul_size is None:
            return None
        return f"{milliseconds(1000 * seconds)}, {speed(2 * trial.matmul_size**3 / seconds)}"

    wait = f"{milliseconds(trial.wait_median_ms)}, at worst {milliseconds(trial.wait_p99_ms)}"
    known = f"{trial.known_answers:,} results, all correct" if trial.known_answers else "not asked"
    return {
        "Time to answer": None if trial.wait_median_ms is None else wait,
        "Upload": rate(trial.up_bytes_per_s),
        "Download": rate(trial.down_bytes_per_s),
        "Speed of this CPU": matmul(trial.matmul_here_s),
        "Known answers": None if trial.known_answers is None else known,
        "Speed of the device": None if trial.checked_flops is None else f"at least {speed(trial.checked_flops)}",
        "Spot checks": None if trial.spot_checks is None else f"{trial.spot_checks:,} rows, all correct",
    }


def pace(gain: float) -> str:
    times = max(gain, 1 / gain)
    than = "as fast as" if gain > 1 else "slower than"
    return "about as fast as" if times < 1.25 else f"{times:,.{1 if times < 20 else 0}f} times {than}"


def trial_verdict(trial: Trial) -> str | None:
    if trial.failure or not (trial.matmul_size and trial.matmul_here_s and trial.checked_flops):
        return trial.failure
    gain = trial.checked_flops * trial.matmul_here_s / (2 * trial.matmul_size**3)
    sentences = (
        f"At multiplying float32 matrices, {trial.label} was {pace(gain)} this machine's CPU, transfers aside.",
        "The results agree.",
        trial.no_known_answers and f"No known answers were asked of it. {trial.no_known_answers}",
        doubt_words(trial.doubt),
        trial.warning,
    )
    return " ".join(filter(None, sentences))


def pool_progress(pool: PoolFigures) -> str:
    return f"{pool.finished:,} of {counted(pool.total, 'task')}" if pool.total else "no tasks"


def pool_standing(pool: PoolFigures) -> str:
    lost = sum(device.state == "lost" for device in pool.devices)
    doing = "running for" if pool.running else "ended after" if pool.finished >= pool.total else "stopped after"
    devices = counted(len(pool.devices), "device") + (f", {lost} lost" if lost else "")
    return f"{devices}, {doing} {duration(pool.wall_s)}"


def pool_trouble(device: PoolDevice) -> str | None:
    return None if device.state in ("borrowing", "ended") else device.state


def pool_pace(device: PoolDevice) -> str | None:
    if not device.done:
        return None
    each_s = device.busy_s / device.done
    return f"{milliseconds(1000 * each_s) if each_s < 1 else f'{each_s:,.1f} s'} each"


def pool_device(device: PoolDevice) -> str:
    work = counted(device.done, "task"), f"{device.share:.0%} of the work", pool_pace(device), pool_trouble(device)
    return f"{device.name} on {device.peer}/{device.device}: {', '.join(filter(None, work))}"


def forecast(report: Report, seconds: float, link: str) -> str:
    change = seconds / (report.wall_s or 1) - 1
    than = "about the same" if abs(change) < 0.02 else f"{abs(change):.0%} {'more' if change > 0 else 'less'}"
    return f"Over {link} it would take about {seconds:,.{1 if seconds < 100 else 0}f} s, {than}."


def _by_cable(report: Report) -> str:
    """Say what the usual remedy would bring, if that is worth a cable."""
    seconds = report.predict(*GIGABIT_CABLE)
    return f" {forecast(report, seconds, 'a gigabit cable')}" if seconds < 0.9 * report.wall_s else ""


def advice(report: Report) -> str:
    """Say what holds a program up, and what would help."""
    if report.wall_s <= 0 or not (report.ops or report.waits or report.bytes_up):
        return "Nothing has been computed on the device yet."
    if 0 < (outage_s := report.seconds.outage) < report.wall_s:
        rest = replace(report, wall_s=report.wall_s - outage_s, seconds=replace(report.seconds, outage=0.0))
        rest.overhead = (report.overhead * report.wall_s - outage_s) / rest.wall_s
        return f"The link was down for {duration(outage_s)}, which is left out here. {advice(rest)}"
    share = {part: seconds / report.wall_s for part, seconds in report.seconds.items()}
    costs = {part: share[part] for part in ("transfer", "network", "startup")}
    costs["calls"] = share["dispatch"] + share["lender"]
    worst = max(costs, key=lambda part: costs[part])
    if report.overhead < _SMALL_OVERHEAD:
        link = share["transfer"] + share["network"]
        saving = f"A faster network would save {'under 1%' if link < 0.01 else f'at most {link:.0%}'}."
        if share["device"] >= share["script"]:
            return f"The device is the limit here, not the link. {saving}"
        return f"The script's own code takes {share['script']:.0%} of the time, so the link is not the limit. {saving}"
    cost = f"{costs[worst]:.0%} of the time"
    if worst == "transfer":
        moved = f"{format_size(report.bytes_up)} up, {format_size(report.bytes_down)} down"
        remedy = f"Keep data on the device, or use a faster link.{_by_cable(report)}"
        return f"Moving data takes {cost} ({moved}). {remedy}"
    if worst == "network":
        sites = sorted(report.wait_sites, key=lambda site: -site.waits)
        where = f", starting with {sites[0].site}" if sites else ""
        remedy = f"Read results less often{where}.{_by_cable(report)}"
        return f"Round trips take {cost} ({counted(report.waits, 'wait')}). {remedy}"
    if worst == "startup":
        return f"Starting takes {cost}. That is paid once, so it matters less in a longer run."
    return f"Handling {counted(report.ops, 'call')} takes {cost}. Fewer and larger operations would help."
