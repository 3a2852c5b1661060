"""A certificate authority of the test's own."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID


class Authority:
    def __init__(self, folder):
        folder.mkdir(parents=True)
        self._folder = folder
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, folder.name)])
        signs = x509.KeyUsage(*[False] * 5, True, True, False, False)
        own = x509.SubjectKeyIdentifier.from_public_key(self._key.public_key())
        self.cert = self._sign("ca", self._name, self._key, [x509.BasicConstraints(True, None), signs, own])

    def issue(self, name, ip="127.0.0.1", common_name=None, passphrase=None, expired=False):
        """The files of a certificate and its key, good for a server or a client."""
        key = ec.generate_private_key(ec.SECP256R1())
        subject = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, name)]
        subject += [x509.NameAttribute(NameOID.COMMON_NAME, common_name)] if common_name else []
        extensions = [
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(ip))]),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ]
        lock = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
        key_file = self._folder / f"{name}.key"
        key_file.write_bytes(key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, lock))
        return self._sign(name, x509.Name(subject), key, extensions, -1 if expired else 1), key_file

    def _sign(self, name, subject, key, extensions, days=1):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), now - 2 * day, now + days * day
        )
        for extension in extensions:
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        file = self._folder / f"{name}.crt"
        file.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
        return file
