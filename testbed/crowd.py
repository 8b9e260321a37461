"""Many real lenders in one process, each with its own identity and port, for filling a borrower's list."""

import asyncio
import sys
from pathlib import Path

from neargpu.api import actions
from neargpu.broker.sharing import Sharing
from neargpu.discovery.interfaces import Network
from neargpu.discovery.mdns import Mdns
from neargpu.protocol.terms import GAPS
from neargpu.store.identity import load_identity
from neargpu.store.settings import Settings

from .machine import Machine

ROOT = Path(__file__).parents[1]


def gather(host: Machine, count: int) -> list[actions.AddAddress]:
    """Start the lenders on a machine. They announce nothing, so return what a borrower must ask to see them."""
    crowd = host.spawn(sys.executable, "-m", "testbed.crowd", host.home / "crowd", str(count), cwd=ROOT)
    assert crowd.stdout is not None
    if not (ports := crowd.stdout.readline().split()):
        raise RuntimeError(f"The crowd did not start: {crowd.communicate()[1]}")
    return [actions.AddAddress(f"{host.address}:{port}") for port in ports]


async def _lend(folder: Path, count: int) -> None:
    lenders: list[Sharing] = []
    for number in range(count):
        home, network = folder / str(number), Network([])
        settings = Settings(name=f"lab-{number + 1:02}", port=0)
        lender = Sharing(home, settings, load_identity(home), network, Mdns(network, lambda: None))
        if lenders:
            lender.engine_manager = lender.catalog.engines = lenders[0].engine_manager  # they have the same engines
        else:
            await lender.engine_manager.probe()
        await lender.share(actions.Share("cpu", agree=[*GAPS]))
        lenders.append(lender)
    print(*(lender.advertising.port for lender in lenders), flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_lend(Path(sys.argv[1]), int(sys.argv[2])))
