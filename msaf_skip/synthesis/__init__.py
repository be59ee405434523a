"""Annotated training songs, arranged and rendered from MIDI files and chord charts."""
