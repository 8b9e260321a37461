import psutil

from neargpu.api import actions
from testbed.machine import until

HELLO = [{"role": "user", "content": "Hello"}]
LETTERS = {"ignore_eos": True, "grammar": "root ::= [a-z ]+"}  # the toy's own words are seldom UTF-8


def say(app, model="toy", tokens=4, **options):
    answer = app.chat.completions.create(
        model=model, messages=HELLO, max_tokens=tokens, temperature=0, extra_body=LETTERS, **options
    )
    return answer if options.get("stream") else answer.choices[0].message.content


def leases(lender):
    return lender.ask(actions.GetStatus()).leases


def loaded(user):
    return user.ask(actions.GetLoaded())


def server_of(lender):
    (lease,) = leases(lender)
    return psutil.Process(lease.pid)


def catch_up(user, lender):
    """Wait until the borrower knows the lender's share as it is now."""

    def knows():
        status, peer = lender.ask(actions.GetStatus(settled=True)), user.peer(lender.name)
        if not (peer and peer.online and peer.devices and peer.address.endswith(f":{status.port}")):
            return False
        return "llama" in peer.devices[0].engines and peer.devices[0].memory_limit == status.shared[0].memory_limit

    until(knows)
