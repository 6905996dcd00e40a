"""Everything that an installation's API gives, so that two of them can be compared."""

import hashlib

from tests.support.gateway import Gateway


def survey(daemon):
    """By route. Bytes are there by their checksum."""
    seen = {}

    def one(path):
        return seen.setdefault(path, daemon.get(path))

    def each(path):
        return seen.setdefault(path, daemon.items(path, limit=1000))

    def raw(path):
        response = daemon.http.get(f"/v1/{path}")
        assert response.status_code in (200, 404), response.text
        seen[path] = hashlib.sha256(response.content).hexdigest() if response.is_success else None
        return seen[path]

    def files(path):
        listed = daemon.http.get(f"/v1/{path}/files").status_code != 404
        for file in each(f"{path}/files") if listed else ():
            assert raw(f"{path}/files/{file['path']}")
        transcript = daemon.http.get(f"/v1/{path}/transcript")
        seen[f"{path}/transcript"] = transcript.json() if transcript.is_success else transcript.status_code

    for path in ("secrets", "destinations", "deliveries"):
        each(path)
    for benchmark in each("benchmarks"):
        for version in each(f"benchmarks/{benchmark['name']}/versions"):
            one(path := f"benchmarks/{benchmark['name']}/versions/{version['number']}")
            assert raw(f"{path}/download")
            for task in each(f"{path}/tasks"):
                one(f"{path}/tasks/{task['name']}")
    for job in each("jobs"):
        # It tells of the workers that there are now.
        del job["waiting"]
        for trial in each(f"jobs/{job['id']}/trials"):
            one(path := f"trials/{trial['id']}")
            assert raw(f"{path}/logs")
            files(path)
    for evaluation in each("evaluations"):
        one(path := f"evaluations/{evaluation['id']}")
        for part in ("tasks", "breakdown", "grid", "failures"):
            one(f"{path}/{part}")
        for position, _ in enumerate(each(f"{path}/samples")):
            one(f"{path}/samples/{position}")
            files(f"{path}/samples/{position}")
    return seen


def pulled(daemon, slug):
    gateway = Gateway(daemon)
    return gateway.keyless.get(gateway.resolve(slug)["downloadUrl"]).raise_for_status().content


def as_known(now, then):
    """Without the fields that have been added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: as_known(value, then[name]) for name, value in now.items() if name in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [as_known(*pair) for pair in zip(now, then, strict=True)]
    return now
