"""Makes the controller's own TLS key and certificate, and keeps them in the state folder."""

import ipaddress
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from isosweep.errors import InputError
from isosweep.files import atomic_write
from isosweep.protocol.pinning import CERTIFICATE_SUBJECT, pin_of
from isosweep.settings import Settings

_KEY_FILE = "tls.key"
_PUBLIC_FOLDER = "certificate"
"""The folder that holds a copy of the certificate and nothing secret, so that containers can share it."""
_PUBLIC_FILE = "controller.pem"

# Clients trust this one certificate and no authority, so dates add nothing. These hold on any machine's clock.
_VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)

_NAMES = (x509.DNSName("isosweep"), x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1")))
"""The names for programs that insist on one, such as Prometheus and curl. Our own clients ignore them."""


@dataclass(frozen=True)
class OwnCertificate:
    """Describes the certificate that a controller has made for itself."""

    key_file: Path
    """The PEM file that holds both the key and the certificate, so that neither is ever there without the other."""
    pin: str


def load_own_certificate(settings: Settings) -> OwnCertificate:
    """Return the state folder's certificate, which is made on first use. Raises `InputError` if its file is damaged.

    Two processes that race to make it get the same one.
    """
    key_file = settings.home / _KEY_FILE
    if not key_file.exists():
        with atomic_write(key_file, mode=0o600, overwrite=False) as file:
            file.write(_make_key_and_certificate())
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(key_file, password="")
    except OSError as error:
        raise InputError(
            f"Cannot use the controller's key {key_file}: {error.strerror}. Restore the file, or delete it to get a "
            "new key. Agents on other machines then need the new command that the controller prints."
        ) from None
    certificate = x509.load_pem_x509_certificate(key_file.read_bytes())
    with atomic_write(settings.folder(_PUBLIC_FOLDER) / _PUBLIC_FILE) as file:
        file.write(certificate.public_bytes(Encoding.PEM))
    return OwnCertificate(key_file, pin_of(certificate.public_bytes(Encoding.DER)))


def _make_key_and_certificate() -> bytes:
    """Return a new key and its self-signed certificate as PEM. The certificate cannot vouch for any other."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string(CERTIFICATE_SUBJECT)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(_VALID_UNTIL)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectAlternativeName(_NAMES), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    key_text = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return key_text + certificate.public_bytes(Encoding.PEM)
