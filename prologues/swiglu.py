from fusedfp8 import epilogues

swiglu = epilogues.swiglu.as_prologue()
