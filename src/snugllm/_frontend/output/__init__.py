"""From token ids to a reply: detokenising, stop strings, thoughts and tool calls."""
