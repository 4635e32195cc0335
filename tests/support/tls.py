"""A CA of our own, and MinIO over HTTPS."""

import datetime
import ipaddress
import shutil
import ssl
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import certifi
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ckptbench.planning.targets import Target
from ckptbench.runner import sandbox
from tests.support.needs import server


def private_ca(folder, name=None):
    """Write a CA's certificate. Returns its file, and a server's context that it vouches for."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    day, pem = datetime.timedelta(days=1), serialization.Encoding.PEM
    ca, server = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("ca", "server"))

    def certificate(subject, extension):
        draft = x509.CertificateBuilder(
            ca, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        return draft.add_extension(extension, False).sign(key, hashes.SHA256()).public_bytes(pem)

    own = x509.DNSName(name) if name else x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    address = x509.SubjectAlternativeName([own])
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "ca.pem").write_bytes(certificate(ca, x509.BasicConstraints(True, None)))
    (folder / "server.pem").write_bytes(certificate(server, address) + secret)
    (folder / "server.key").write_bytes(secret)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem")
    return folder / "ca.pem", context


@contextmanager
def s3_over_https(scratch=None, *flags):
    """Its `ca_bundle` holds all the usual authorities too, since a bundle's size matters."""
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder, port = Path(name), sandbox.free_port()
        (certificates := folder / "certs").mkdir()
        authority, _ = private_ca(folder)
        chain = (folder / "server.pem").read_text().partition("-----BEGIN PRIVATE")[0]
        (certificates / "public.crt").write_text(chain)
        shutil.copy(folder / "server.key", certificates / "private.key")
        bundle = folder / "bundle.pem"
        bundle.write_text(Path(certifi.where()).read_text() + authority.read_text())
        keys = {"access_key_id": "over-https", "secret_access_key": "not-a-real-key"}
        options = keys | {"region": "us-east-1", "ca_bundle": str(bundle)}
        url = f"https://127.0.0.1:{port}"
        target = Target(
            name="s3", backend="s3", place="s3://tests", endpoint_url=url, options=options
        )
        server("minio")
        *command, data = sandbox._minio(port, name, "")
        quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(
            [*command, *flags, data], env=sandbox._environment(keys), **quiet
        ) as minio:
            try:
                sandbox._wait_for_port(minio, "minio", port)
                sandbox._create_bucket(target)
                yield target
            finally:
                minio.kill()
