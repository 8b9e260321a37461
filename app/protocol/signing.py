"""Signs with the key of a node's certificate, and finds out who has signed."""

from dataclasses import dataclass

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from ..errors import ProtocolError
from .addresses import fingerprint_of
from .pairing import Proof, digest

_SCHEME = ec.ECDSA(hashes.SHA256())


def _statement(fields: tuple[bytes | str, ...]) -> bytes:
    return b"NearGPU" + digest(*fields)  # TLS signs with the same key, but only what begins with 64 spaces


@dataclass(frozen=True)
class Signer:
    key: ec.EllipticCurvePrivateKey
    certificate: bytes  # DER

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.certificate)

    def prove(self, *fields: bytes | str) -> Proof:
        return Proof(self.certificate, self.key.sign(_statement(fields), _SCHEME))


def signer_of(proof: Proof, *fields: bytes | str) -> str:
    """Return the fingerprint of whoever signed just these fields."""
    try:
        key = x509.load_der_x509_certificate(proof.certificate).public_key()
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise InvalidSignature
        key.verify(proof.signature, _statement(fields), _SCHEME)
    except (InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion, ValueError):
        raise ProtocolError("A signature does not fit what it is said to be of.") from None
    return fingerprint_of(proof.certificate)
