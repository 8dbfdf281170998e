"""The bytes that each token adds to a text. A token may hold only a part of a UTF-8 character."""

import re

import tokenizers

_REPLACEMENT = "\ufffd"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a visible byte as itself, and the others in order from U+0100."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(0x100 + i): byte for i, byte in enumerate(hidden)}


_ALPHABET = _byte_level_alphabet()


class TokenBytes(dict[int, bytes]):
    """Maps a token id to its bytes. It fills on first use, since most of a vocabulary never comes up."""

    def __init__(self, backend: tokenizers.Tokenizer, hidden: frozenset[int] = frozenset()) -> None:
        super().__init__(dict.fromkeys(hidden, b""))
        self._backend, self._decoder = backend, backend.decoder

    def __missing__(self, token_id: int) -> bytes:
        piece = self._backend.id_to_token(token_id)
        # A model may have more rows of logits than its tokenizer has tokens.
        self[token_id] = b"" if piece is None else self._spell(piece)
        return self[token_id]

    def _spell(self, piece: str) -> bytes:
        decoder = self._decoder
        # Decoders strip the space that begins a text, so give the piece something to follow.
        text: str = decoder.decode(["a", piece])[1:] if decoder else f" {piece}"
        if _REPLACEMENT not in text or _REPLACEMENT in piece:
            return text.encode()
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return bytes(_ALPHABET[letter] for letter in piece)
