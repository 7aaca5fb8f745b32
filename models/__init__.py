"""Cases, their ids and input data, and their expected outputs from eager torch."""
