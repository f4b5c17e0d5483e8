from fusedfp8 import epilogues

silu = epilogues.silu.as_prologue()
