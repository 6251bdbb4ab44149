import numpy as np, types
from ...model import signals
from ...model.log import as_logs
from .samples import tabulated
from .estimate import estimate
from .assemble import as_latent_lqr
def fit_latent(logs,*,latent,R,seed=0,input_limits=None):
    logs=as_logs(logs); m=logs[0].u.shape[1]
    s,un=tabulated(logs,np.atleast_2d(R),np.random.default_rng(seed))
    e=estimate(s,latent)
    return types.SimpleNamespace(e=e,s=s,policy=as_latent_lqr(e,s,un,None,log=logs[0],latent=latent,limits=signals.limits(input_limits,m,"x")))
