"""Messages for people who are in the UI, where there are config keys and no flags."""

import re

_KEYS = (
    *("on-bad-file skip", "engine spark", "records rows", "source", "out", "force", "max-configs"),
    *("workers", "memory", "master", "spark-conf", "replace", "rounds", "early-stopping"),
)
_BUILD_FLAGS = ("prune", "collection", "split")
# Not within a quoted command, and not within a file's name.
_FLAG = re.compile(
    rf"`[^`]*`|(?:\b([Pp]ass) )?(?<!\S)--({'|'.join(_KEYS + _BUILD_FLAGS)})(?![\w-]|.*\.npz)"
)


def for_the_ui(message: str) -> str:
    def reword(match: re.Match[str]) -> str:
        verb, flag = match.groups()
        if not flag:
            return match[0]
        if flag in _BUILD_FLAGS:
            new_verb, words = "run", f"`tile-assets build --{flag}`"
        else:
            new_verb, key = "set", flag.replace("-", "_").replace(" ", ": ")
            words = f"`{key}` in the Launchpad"
        return f"{new_verb.title() if verb == 'Pass' else new_verb} {words}" if verb else words

    return _FLAG.sub(reword, message)
