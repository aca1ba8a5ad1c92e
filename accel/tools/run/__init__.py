"""What ``accel run`` does inside each Python process that it starts.

Two rules cover it. Asking *whether* CUDA is there is answered by who asks: yes to the user's code, the truth to
libraries. *Doing* something on CUDA is redirected for libraries too, since they act for the user.
"""
