sacctmgr -i add account loans
sacctmgr -i add user "$user" Account=loans QOS=pods DefaultQOS=pods
