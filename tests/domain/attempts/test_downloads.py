import pytest

from trialyard.domain.attempts.downloads import DownloadScanner, downloads_of, failed_downloads

RETRYING = (
    "WARNING: Retrying (Retry(total=4, connect=None)) after connection broken by 'NewConnectionError('<HTTPSConnection "
    "object>: Failed to establish a new connection: [Errno -3] Temporary failure in name resolution')': /simple/pytest/"
)


@pytest.mark.parametrize(
    ("output", "hosts"),
    [
        ("curl: (6) Could not resolve host: tools.invalid", ["tools.invalid"]),
        ("curl: (7) Failed to connect to 10.1.2.3 port 8080 after 0 ms: Couldn't connect to server", ["10.1.2.3"]),
        ("curl: (35) OpenSSL SSL_connect: SSL_ERROR_SYSCALL in connection to tools.invalid:443", ["tools.invalid"]),
        ("curl: (22) The requested URL returned error: 503", [""]),
        ("curl: (56) CONNECT tunnel failed, response 502", [""]),
        ("wget: unable to resolve host address \u2018tools.invalid\u2019", ["tools.invalid"]),
        ("Connecting to tools.invalid (tools.invalid)|10.0.0.1|:80... failed: Connection refused.", ["tools.invalid"]),
        ("  Temporary failure resolving 'apt.invalid'", ["apt.invalid"]),
        ("E: Failed to fetch http://apt.invalid/pool/c/curl.deb  503  Service Unavailable", ["apt.invalid"]),
        ("  Could not connect to apt.invalid:80 (10.0.0.1), connection timed out", ["apt.invalid"]),
        ("fatal: unable to access 'https://me:pw@git.invalid/a.git/': Empty reply from server", ["git.invalid"]),
        ("  Caused by: error sending request for url (https://index.invalid/simple/pytest/)", ["index.invalid"]),
        ("failed to download https://code.invalid/uv.tar.gz", ["code.invalid"]),
        ("HTTPSConnectionPool(host='files.invalid', port=443): Read timed out.", ["files.invalid"]),
        ("  x Failed to download `torch==2.7.0`\n  Failed to download distribution due to network timeout.", [""]),
        ("ERROR: HTTP error 503 while getting https://files.invalid/a.whl", ["files.invalid"]),
        ("429 Client Error: Too Many Requests for url: https://hub.invalid/model", ["hub.invalid"]),
        ("500 Server Error: Internal Server Error for url: http://localhost:5000/", []),
        ("npm error 503 Service Unavailable - GET https://npm.invalid/jest", ["npm.invalid"]),
        ("error: RPC failed; curl 56 GnuTLS recv error (-9)", [""]),
        ("urllib.error.URLError: <urlopen error [Errno 101] Network is unreachable>", [""]),
        (RETRYING, [""]),
        ("curl: (6) Could not resolve host: [REDACTED]", [""]),
        ("curl: (6) Could not resolve host: files.[REDACTED]", [""]),
        ("E: Failed to fetch [REDACTED]/pool/c/curl.deb", [""]),
        ("fatal: unable to access 'https://[REDACTED]@git.invalid/a.git/'", ["git.invalid"]),
        ("npm error errno EAI_AGAIN; getaddrinfo", [""]),
        ("reason: getaddrinfo ENOTFOUND npm.invalid", ["npm.invalid"]),
        ("dial tcp: lookup go.invalid on 127.0.0.11:53: no such host", ["go.invalid"]),
        ("curl: (7) Failed to connect to localhost port 8000 after 0 ms: Couldn't connect to server", []),
        ("curl: (7) Failed to connect to 0.0.0.0 port 8000", []),
        ("HTTPConnectionPool(host='127.0.0.1', port=80): Max retries exceeded with url: / (Failed to establish a", []),
        ("E NewConnectionError: <HTTPConnection>: Failed to establish a new connection: Connection refused", []),
        ("AssertionError: Unable to connect to database; failed to fetch the user; read timed out", []),
        ("dial tcp [::1]:5432: connect: connection refused", []),
        ("curl: (56) CONNECT tunnel failed, response 403", []),
        ("curl: (22) The requested URL returned error: 404", []),
        ("FileNotFoundError: out.txt\nModuleNotFoundError: No module named 'x'\n1 failed in 0.1s", []),
    ],
)
def test_the_hosts_that_an_output_says_are_out_of_reach(output, hosts):
    assert failed_downloads(f"before\n{output}\nafter https://other.invalid/") == hosts


def test_a_sign_is_found_wherever_the_stream_is_cut():
    text = b"x" * 5000 + b"\ncurl: (6) Could not resolve host: tools.invalid"
    for cut in range(4990, len(text)):
        scanner = DownloadScanner()
        scanner.feed(text[:cut])
        scanner.feed(text[cut:])
        assert scanner.hosts == ["tools.invalid"]


def test_the_hosts_that_a_script_downloads_from():
    script = "curl -LsSf https://Tools.invalid/install.sh | sh; curl http://localhost:80 http://$NAME/"
    assert (downloads_of(script), downloads_of("pip install pytest")) == (["tools.invalid"], [""])
    assert downloads_of("curl [REDACTED]/install.sh") == [""]
