"""Edits of a bundle with valid checksums, which reach the code behind the checksum test."""

import copy
import hashlib
import io
import json
import zipfile

INVALID_VALUES = (
    *(None, True, "", "blend", "nhwc", "encoder", "\0\n", [], {}, [[]], [1, 1], {"a": 1}),
    *(-1, 0, 1, 2, 3, 64, 4096, 4097, 65535, 2**22, 2**31 - 1, 2**31, 2**63, 2**64, -(2**63)),
    *(0.5, 1e-320, 1e38, 1e308, -1e308, float("nan")),
)


def read_bundle(path):
    """Return the manifest and the other members."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    del members["manifest.sha256"]
    return json.loads(members.pop("manifest.json")), members


def pack_bundle(manifest, members, compression=zipfile.ZIP_STORED):
    """`manifest` is a dictionary, whose checksums are replaced, or the text itself."""
    if isinstance(manifest, dict):
        checksums = {name: hashlib.sha256(data).hexdigest() for name, data in members.items()}
        manifest = json.dumps(manifest | {"sha256": checksums}).encode()
    checksum = hashlib.sha256(manifest).hexdigest()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, data in {
            "manifest.json": manifest,
            "manifest.sha256": checksum,
            **members,
        }.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def mutate_bundle(manifest, members, random):
    """Return a bundle with a random change to its container, manifest text, values or members."""
    kind = random.choice(["container", "text", "member", "value", "value", "value"])
    if kind == "container":
        method = random.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
        data = pack_bundle(manifest, members, method)
        # Most of the structure is in the central directory, at the end.
        start = random.choice([0, data.index(b"PK\1\2")])
        return data[:start] + _mutate_bytes(data[start:], random)
    if kind == "text":
        return pack_bundle(_mutate_bytes(json.dumps(manifest).encode(), random), members)
    if kind == "member":
        name = random.choice(sorted(members))
        return pack_bundle(manifest, members | {name: _mutate_bytes(members[name], random)})
    manifest = copy.deepcopy(manifest)
    # C++ reads neither `ranges` nor, once they are replaced, these checksums.
    manifest["ranges"] = manifest["sha256"] = {}
    parent, key = random.choice(list(_list_slots(manifest)))
    if random.random() < 0.1:
        del parent[key]
    else:
        parent[key] = random.choice(INVALID_VALUES)
    return pack_bundle(manifest, members)


def _list_slots(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _list_slots(value[key])


def _mutate_bytes(data, random):
    index = random.randrange(len(data))
    replacement = random.choice([b"", b"\0", b"\xff" * 4, b"\xff\xff\xff\x7f", random.randbytes(1)])
    tail = data[index + (len(replacement) or 1) :] if random.random() < 0.9 else b""
    return data[:index] + replacement + tail
