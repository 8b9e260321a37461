"""This node's key and self-signed certificate. Borrowers pin the certificate, so it is made once and kept."""

import datetime
import re
import ssl
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ..errors import StoreError
from ..protocol.signing import Signer
from .files import check_version, read_if_present, write_atomically

FILE = "identity.pem"
VERSION = 1


@dataclass(frozen=True)
class Identity:
    fingerprint: str
    tls: ssl.SSLContext
    signer: Signer


def load_identity(folder: Path) -> Identity:
    path = folder / FILE
    content = read_if_present(path)
    if content is None:
        content = _generate()
        write_atomically(path, content)
    if version := re.match(rb"NearGPU identity, version (\d+)", content):
        check_version(path, int(version[1]), VERSION)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.minimum_version = ssl.TLSVersion.TLSv1_3
    tls.num_tickets = 0  # a resumed TLS session would show no certificate
    try:
        tls.load_cert_chain(path)
        certificate = x509.load_pem_x509_certificate(content).public_bytes(serialization.Encoding.DER)
        key = serialization.load_pem_private_key(content, None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError
    except (ValueError, ssl.SSLError):
        raise StoreError(
            f"{path} is damaged. Restore it from a backup, or delete it: this machine then gets a new identity, "
            "and those who borrow from it must pair again."
        ) from None
    signer = Signer(key, certificate)
    return Identity(signer.fingerprint, tls, signer)


def _generate() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "NearGPU")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime(2000, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    return (
        f"NearGPU identity, version {VERSION}\n".encode()
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        + certificate.public_bytes(pem)
    )
