"""The prompt cache on a file system that fills before its budget does."""

from daemon import TINY, Daemon, wait_until


def test_new_prompts_push_out_the_oldest(tmp_path):
    def cached(first_token):
        answer = server.complete([first_token] * 200, max_tokens=1).json()
        wait_until(lambda: not server.worker_is_saving(server.replicas()[0]["pid"]))
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    mounted = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=2m none "$0" && exec "$@"',
        tmp_path,
    ]
    config = f"prompt_cache_folder = '{tmp_path}'\n[[model]]\nreplicas = 1\n"
    with Daemon(TINY, config=config, under=mounted) as server:
        assert [cached(token) for token in range(65, 105)] == [0] * 40
        assert "1 replica replaced" in server.reload(config + "max_tokens = 5").stdout
        assert cached(104) >= 192 and cached(65) == 0
