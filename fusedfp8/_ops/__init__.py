"""What a prologue or an epilogue is: its contract, its key, chains of them and their derivatives."""
