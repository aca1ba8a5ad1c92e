"""``accel preflight``: will a script run on a chip, will it fit, and what will be slow?

command.py starts one process for each chip. There rehearse.py runs the script on ``accel_sim.rehearsal``.
"""
