"""The pairing exchange, as two state machines: messages in, messages out.

    borrower                         lender
    Hello(versions, name)       ->
                                <-   Commit(version, name, hash of the lender's nonce)
    Nonce                       ->
                                <-   Reveal(nonce)
         both work out the code; the owner types what the borrower's screen shows
    Confirm                     ->
                                <-   Grant(token), once the code is typed and confirmed, in either order
    Acknowledge                 ->   stores the pairing
    stores the pairing          <-   Done

The lender commits to its nonce before it sees the borrower's, so neither end, nor anyone between them, can steer
the code. The code covers the certificate of the live connection, so a machine in the middle shows up as a wrong
code. With an invitation, Hello holds its secret and the lender answers with Grant at once.

For a mutual pairing, Acknowledge brings a token in return. When Hello names a group, no pairing is stored: the token
is the secret of an invitation to it.

Each side expects exactly one message at a time. Anything else raises, and the exchange can never continue.
"""

import hashlib
import hmac
import re
import secrets
from collections.abc import Callable
from typing import Annotated

import msgspec

from ..errors import BadInput, Error, Failure, PairingFailed
from ..text import MAX_NAME, typed
from .codec import Decoder
from .version import VERSIONS, Versions, agree

Bytes32 = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_NAME)]


class Proof(msgspec.Struct, frozen=True):
    """A signature, and the certificate whose key made it."""

    certificate: Annotated[bytes, msgspec.Meta(max_length=2048)]
    signature: Annotated[bytes, msgspec.Meta(max_length=256)]


class Return(msgspec.Struct, frozen=True):
    """What lets the lender borrow in turn."""

    token: Bytes32
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    proof: Proof  # of "mutual", the lender's fingerprint and the lender's token


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Hello(_Message, frozen=True):
    versions: Versions
    name: Name
    invitation: bytes | None = None
    mutual: bool = False
    group: Annotated[str, msgspec.Meta(max_length=MAX_NAME)] | None = None  # to join; empty for the admin's only one


class Commit(_Message, frozen=True):
    version: int
    name: Name
    commitment: Bytes32


class Nonce(_Message, frozen=True):
    nonce: Bytes32


class Reveal(_Message, frozen=True):
    nonce: Bytes32


class Confirm(_Message, frozen=True):
    pass


class Grant(_Message, frozen=True):
    name: Name
    token: Bytes32


class Acknowledge(_Message, frozen=True):
    back: Return | None = None


class Done(_Message, frozen=True):
    pass


class Abort(_Message, frozen=True):
    failure: Failure


Message = Hello | Commit | Nonce | Reveal | Confirm | Grant | Acknowledge | Done | Abort
decode_message: Decoder[Message] = Decoder(Message)


def digest(*fields: bytes | str | int) -> bytes:
    """Hash fields with their lengths, so that no two lists of fields give the same input."""
    encoded = (field if isinstance(field, bytes) else str(field).encode() for field in fields)
    return hashlib.sha256(b"".join(len(field).to_bytes(4, "big") + field for field in encoded)).digest()


def secret_hash(secret: bytes) -> str:
    """Return what a lender stores in place of a token or an invitation's secret."""
    return hashlib.sha256(secret).hexdigest()


def parse_code(text: str) -> str:
    code = re.sub(r"[\s.,\u2010-\u2015-]", "", typed(text))
    if not re.fullmatch(r"[0-9]{6}", code):
        raise BadInput("A pairing code is six digits, like 123 456. Type the one on the borrower's screen.")
    return code


def format_code(code: str) -> str:
    return f"{code[:3]} {code[3:]}"


class _Side:
    def __init__(self, fingerprint: str, expected: type[Message] | None) -> None:
        self.code: str | None = None
        self.token: bytes | None = None
        self.trusted = False  # the exchange ran to its end: store the pairing
        self.borrower_name = ""
        self.lender_name = ""
        self._fingerprint = bytes.fromhex(fingerprint)
        self._version = 0
        self._nonce = secrets.token_bytes(32)
        self._expected = expected
        self._failed = False

    def receive(self, message: Message) -> Message | None:
        """Take the other side's message, and return the answer to it if there is one yet."""
        if isinstance(message, Abort):
            raise self._fail(message.failure.error())
        if self._failed or type(message) is not self._expected:
            raise self._surprise(f"a {type(message).__name__} message came out of turn")
        self._expected = None
        try:
            return self._advance(message)
        except Error as error:
            raise self._fail(error) from None

    def _advance(self, message: Message) -> Message | None:
        raise NotImplementedError

    def _fail(self, error: Error) -> Error:
        self._failed = True
        return error

    def _surprise(self, what: str) -> Error:
        return self._fail(PairingFailed(f"Pairing stopped because {what}. Nothing was stored. Start pairing again."))

    def _transcript(self, label: str, *nonces: bytes) -> bytes:
        return digest(label, self._version, self._fingerprint, self.borrower_name, self.lender_name, *nonces)

    def _work_out_code(self, borrower_nonce: bytes, lender_nonce: bytes) -> None:
        self.code = f"{int.from_bytes(self._transcript('code', borrower_nonce, lender_nonce), 'big') % 10**6:06}"


class BorrowerSide(_Side):
    """The borrower's side of the exchange. `fingerprint` must come from the live connection."""

    def __init__(
        self,
        name: str,
        fingerprint: str,
        invitation: bytes | None = None,
        back: Callable[[bytes], Return] | None = None,
        group: str | None = None,
    ) -> None:
        """For a mutual pairing, `back` answers the lender's token."""
        super().__init__(fingerprint, Commit if invitation is None else Grant)
        self.borrower_name = name
        self.hello = Hello(VERSIONS, name, invitation, back is not None, group)
        self._back = back
        self._commitment = b""
        self._confirmed = False

    def confirm(self) -> Confirm:
        """Pass on the borrower's word that the owner has typed the code."""
        if self._failed or self.code is None or self._confirmed:
            raise self._surprise("there was no code to confirm")
        self._confirmed, self._expected = True, Grant
        return Confirm()

    def _advance(self, message: Message) -> Message | None:
        match message:
            case Commit(version, name, commitment):
                self._version = agree(VERSIONS, Versions(version, version), self.borrower_name, name)
                self.lender_name, self._commitment, self._expected = name, commitment, Reveal
                return Nonce(self._nonce)
            case Reveal(nonce):
                if not hmac.compare_digest(self._commitment, self._transcript("commit", nonce)):
                    raise self._surprise("the lender's proof did not fit; another machine may be in between")
                self._work_out_code(self._nonce, nonce)
            case Grant(name, token):
                self.lender_name, self.token, self._expected = self.lender_name or name, token, Done
                return Acknowledge(self._back(token) if self._back else None)
            case Done():
                self.trusted = True
        return None


class LenderSide(_Side):
    """The lender's side. `check_invitation` raises unless the secret belongs to an open invitation."""

    def __init__(self, name: str, fingerprint: str, check_invitation: Callable[[bytes], object]) -> None:
        super().__init__(fingerprint, Hello)
        self.lender_name = name
        self.invitation: bytes | None = None
        self.mutual = False
        self.back: Return | None = None
        self.group: str | None = None
        self._check_invitation = check_invitation
        self._typed = False
        self._confirmed = False

    def type_code(self, code: str) -> Grant | None:
        """Check the code that the owner has typed. There is one try."""
        if self._failed or self.code is None or self._typed:
            raise self._surprise("no code was asked for")
        if not hmac.compare_digest(code.encode(), self.code.encode()):
            raise self._fail(
                PairingFailed(
                    f"The code typed on {self.lender_name} is not the one shown on {self.borrower_name}. "
                    f"Nothing was stored. Start pairing again on {self.borrower_name} for a new code."
                )
            )
        self._typed = True
        return self._grant() if self._confirmed else None

    def _advance(self, message: Message) -> Message | None:
        match message:
            case Hello(versions, name, invitation, mutual, group):
                self.borrower_name, self.mutual, self.group = name, mutual, group
                if group is not None and (mutual or invitation is not None):
                    raise self._surprise("a group is joined by six digits, or by an invitation of its own")
                self._version = agree(VERSIONS, versions, self.lender_name, name)
                if invitation is not None:
                    self._check_invitation(invitation)
                    self.invitation = invitation
                    return self._grant()
                self._expected = Nonce
                return Commit(self._version, self.lender_name, self._transcript("commit", self._nonce))
            case Nonce(nonce):
                self._work_out_code(nonce, self._nonce)
                self._expected = Confirm
                return Reveal(self._nonce)
            case Confirm():
                self._confirmed = True
                return self._grant() if self._typed else None
            case Acknowledge(back):
                if self.mutual != (back is not None):
                    raise self._surprise("it did not end as it was announced")
                self.back, self.trusted = back, True
                return Done()
        return None

    def _grant(self) -> Grant:
        self.token, self._expected = secrets.token_bytes(32), Acknowledge
        return Grant(self.lender_name, self.token)
