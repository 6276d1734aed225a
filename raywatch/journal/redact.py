"""Takes the credentials out of the URLs in a text."""

import re

# Azure's abfs:// and wasb:// have the container's name before the @. An unescaped secret key may hold a slash.
_USER = re.compile(
    r"""(?<!abfs)(?<!abfss)(?<!wasb)(?<!wasbs)://(?:[^\s/"]{0,4096}@|[^\s/:"]{1,256}:(?!\d+[/?#])[^\s"]{1,256}@)"""
)
# Any query, since no list of the names for a signature is complete. HTTP libraries quote one without its host.
_QUERY = re.compile(r"""(?<=[^\s?])\?(?=[\w.%-]{1,64}=)[^\s'"<>()]*""")


def redact(text: str) -> str:
    """`https://me:pw@host/file?sig=1` becomes `https://***@host/file?***`."""
    return _QUERY.sub("?***", _USER.sub("://***@", text))
